// A masked product for which packing would not pay, as it has few rows, columns or terms. The
// right factor is masked as it is read, and the result is written in long runs. The order of
// additions is that of masked.h.
#pragma once

#include "cpu/simd/in_place.h"
#include "cpu/simd/masked.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Only a lone vector may be ragged. `highest` is at least the columns' highest key.
template <int Rows, int Vectors, bool Masked>
FASTRBM_INLINE void multiply_in_place(const MaskedProduct& job, int64_t row, int column,
                                      int32_t highest, bool seen) {
  const StridedRows<Rows> left(job.left, row, job.rows);
  const int32_t* column_keys = job.column_keys + column;
  const int64_t down = job.right.down, width = Vectors > 1 ? kLanes : job.width - column;
  const auto each = [&](auto work) __attribute__((always_inline)) {
    FASTRBM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) work(r, v);
    }
  };
  const auto shown = [&](Floats x, int v, int32_t key) __attribute__((always_inline)) {
    return read<Ints>(column_keys + v * kLanes) >= key ? x : Floats{};
  };
  const bool deep = job.depth > kTile;
  Floats earlier[Rows][Vectors], total[Rows][Vectors];
  for (int64_t first = 0;; first += kTile) {
    const int depth = seen ? int(smaller(kTile, job.depth - first)) : 0;
    const Range terms = seen_by(highest, Masked ? job.term_keys + first : nullptr, depth);
    each([&](int r, int v) { total[r][v] = Floats{}; });
    for (int64_t k = first + terms.first; k < first + terms.end; ++k) {
      const float* from = job.right.data + k * down + column;
      Floats run[Vectors];
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (Vectors > 1 && v * kLanes % 16 == 0 && deep) prefetch(from + v * kLanes, 64 * down);
        run[v] = read_first(from + v * kLanes, width);
        if (Masked) run[v] = shown(run[v], v, job.term_keys[k]);
      }
      each([&](int r, int v) {
        total[r][v] = fma(splat(left.starts[r][k * left.step]), run[v], total[r][v]);
      });
    }
    if (first > 0) each([&](int r, int v) { total[r][v] += earlier[r][v]; });
    if (!seen || first + kTile >= job.depth) break;
    each([&](int r, int v) { earlier[r][v] = total[r][v]; });
  }
  if (!Masked && job.row_keys)
    each([&](int r, int v) { total[r][v] = shown(total[r][v], v, job.row_keys[row + r]); });
  each([&](int r, int v) {
    float* to = job.out + (row + r) * job.out_stride + column + v * kLanes;
    width >= kLanes ? write(to, total[r][v]) : write_first(to, total[r][v], int(width));
  });
}

// `highest` has a key for each tile.
template <int Rows, bool Masked>
void multiply_band_in_place(const MaskedProduct& given, int64_t row, const int32_t* highest) {
  const MaskedProduct job = given;
  constexpr int kWide = vectors_for(Rows);
  int32_t lowest = job.row_keys ? INT32_MAX : INT32_MIN;
  for (int r = 0; job.row_keys && r < Rows; ++r)
    lowest = job.row_keys[row + r] < lowest ? job.row_keys[row + r] : lowest;
  const auto multiply = [&](auto vectors, int column) __attribute__((always_inline)) {
    const int32_t key = highest[column / kTile];
    multiply_in_place<Rows, decltype(vectors)::value, Masked>(job, row, column, key, key >= lowest);
  };
  int column = 0;
  for (; column + kWide * kLanes <= job.width; column += kWide * kLanes)
    multiply(std::integral_constant<int, kWide>(), column);
  for (; kWide > 2 && column + 2 * kLanes <= job.width; column += 2 * kLanes)
    multiply(std::integral_constant<int, 2>(), column);
  for (; column < job.width; column += kLanes) multiply(std::integral_constant<int, 1>(), column);
}

void masked_in_place(const MaskedProduct& job) {
  int32_t highest[kInPlaceTiles];
  for (int first = 0; first < job.width; first += kTile) {
    highest[first / kTile] =
        highest_of(job.column_keys + first, int(smaller(kTile, job.width - first)));
  }
  in_bands<kProductRows>(0, job.rows, [&](auto band, int64_t row) {
    constexpr int rows = decltype(band)::value;
    job.term_keys ? multiply_band_in_place<rows, true>(job, row, highest)
                  : multiply_band_in_place<rows, false>(job, row, highest);
  });
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
