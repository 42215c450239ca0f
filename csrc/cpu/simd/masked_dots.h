// A masked product with few columns and many terms, as dot products. Both factors are read in
// place and in long runs, where packing would transpose every weight.
#pragma once

#include "cpu/simd/in_place.h"
#include "cpu/simd/masked.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Each lane adds 64 terms before the lanes are added up.
constexpr int kDottedTerms = kTile * kLanes;

// Four columns of a few rows. The last column repeats if there are too few.
template <int Rows, bool Masked>
FASTRBM_INLINE void dot_band(const MaskedProduct& job, int64_t row, int column, Range terms,
                             Row* sums) {
  const float *left[Rows], *right[4];
  int32_t column_keys[4];
  for (int r = 0; r < Rows; ++r) left[r] = job.left.from(row + r, 0).data;
  for (int i = 0; i < 4; ++i) {
    const int64_t own = smaller(column + i, job.width - 1);
    right[i] = job.right.from(0, own).data, column_keys[i] = job.column_keys[own];
  }
  Four found[Rows] = {};
  for (int64_t k = terms.first / kLanes * kLanes; k < terms.end;) {
    Floats total[Rows][4] = {};
    const auto add = [&](int64_t count) __attribute__((always_inline)) {
      Floats runs[4];
      FASTRBM_UNROLL
      for (int i = 0; i < 4; ++i) {
        runs[i] = in_register(read_first(right[i] + k, count));
        if (Masked) runs[i] = read<Ints>(job.term_keys + k) <= column_keys[i] ? runs[i] : Floats{};
      }
      FASTRBM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats values = in_register(read_first(left[r] + k, count));
        FASTRBM_UNROLL
        for (int i = 0; i < 4; ++i) total[r][i] = fma(values, runs[i], total[r][i]);
      }
    };
    const int64_t end = smaller((k / kDottedTerms + 1) * kDottedTerms, terms.end);
    for (; k + kLanes <= end; k += kLanes) add(kLanes);
    if (k < end) add(end - k), k = end;
    FASTRBM_UNROLL
    for (int r = 0; r < Rows; ++r) found[r] += sum_each(total[r]);
  }
  for (int r = 0; r < Rows; ++r) write(reinterpret_cast<float*>(sums[r]) + column, found[r]);
}

void masked_dots(const MaskedProduct& given) {
  const MaskedProduct job = given;
  Range terms[kTile / 4];
  for (int column = 0; column < job.width; column += 4) {
    const int32_t highest =
        highest_of(job.column_keys + column, int(smaller(4, job.width - column)));
    terms[column / 4] = seen_by(highest, job.term_keys, int(job.depth));
  }
  const Finisher finisher(job, Columns(job.column_keys, job.width));
  in_bands<kPlaceRows>(0, job.rows, [&](auto band, int64_t row) {
    constexpr int rows = decltype(band)::value;
    Row sums[rows] = {};
    for (int column = 0; column < job.width; column += 4) {
      job.term_keys ? dot_band<rows, true>(job, row, column, terms[column / 4], sums)
                    : dot_band<rows, false>(job, row, column, terms[column / 4], sums);
    }
    finisher.finish(int(row), int(row) + rows, sums);
  });
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
