// The innermost loop of a product whose left factor is read in place, by its strides.
#pragma once

#include "cpu/simd/vector.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// A few rows of a matrix. The last one repeats if there are too few, so one loop fits every count.
template <int Rows>
struct StridedRows {
  const float* starts[Rows];
  int64_t step;

  FASTRBM_INLINE StridedRows(Matrix matrix, int64_t first, int64_t end) : step(matrix.across) {
    FASTRBM_UNROLL
    for (int r = 0; r < Rows; ++r)
      starts[r] = matrix.data + smaller(first + r, end - 1) * matrix.down;
  }

  // Adds the terms from `first` to `end`, in order. Row k of the right factor is at panel + k *
  // pitch.
  template <int Vectors>
  FASTRBM_INLINE void add_products(const float* panel, int pitch, int64_t first, int64_t end,
                                   Floats (&total)[Rows][Vectors]) const {
    int64_t at = first * step;
    for (const float* from = panel + first * pitch; from < panel + end * pitch; from += pitch) {
      Floats right[Vectors];
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) right[v] = read<Floats>(from + v * kLanes);
      FASTRBM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats left = splat(starts[r][at]);
        FASTRBM_UNROLL
        for (int v = 0; v < Vectors; ++v) total[r][v] = fma(left, right[v], total[r][v]);
      }
      at += step;
    }
  }
};

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
