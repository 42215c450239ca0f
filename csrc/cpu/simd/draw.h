// What the draws of every kind of unit share, with the annealing increment on the way.
//
// Annealing tracks the law of the odd layers with the even ones summed out. A step draws the odd
// layers at beta_before and adds the change in their own energy; then it adds the change in each
// even unit's log-partition function, and draws the even layers at beta_after. Tempering weighs in
// the same way, against the beta of the partner rung, but draws the even layers in a second pass
// that follows the swaps.
#pragma once

#include "cpu/simd/noise.h"
#include "cpu/simd/patch.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

FASTRBM_INLINE float drawn_beta(const Draw& job, const Seat& seat) {
  return job.log_weights && !job.odd ? seat.beta_after : seat.beta_before;
}

// A change of `linear` + log(`ratio`).
struct SoftplusChange {
  Floats linear, ratio;
};

// The sum of softplus(after(v)) - softplus(before(v)) over the first `vectors`, rounded up to an
// even number.
template <class Before, class After>
FASTRBM_INLINE SoftplusChange softplus_change(Before before, After after, int vectors) {
  // softplus(a) = max(a, 0) + log(1 + exp(-|a|)), and the logarithms merge into one.
  Floats linear = {}, numerator = splat(1.0f), denominator = splat(1.0f);
  for (int first = 0; first < vectors; first += kInStep / 2) {
    Floats small[kInStep];
    FASTRBM_UNROLL
    for (int i = 0; i < kInStep; i += 2) {
      const int v = first + i / 2;
      const Floats from = before(v), to = after(v);
      linear += max(to, Floats{}) - max(from, Floats{});
      small[i] = minus_abs(to), small[i + 1] = minus_abs(from);
    }
    exp_each(small);
    FASTRBM_UNROLL
    for (int i = 0; i < kInStep; i += 2) {
      numerator = fma(numerator, small[i], numerator);
      denominator = fma(denominator, small[i + 1], denominator);
    }
  }
  return {linear, numerator / denominator};
}

// Returns a vector that is NaN somewhere unless the change is finite.
FASTRBM_INLINE Floats add_to_log_weight(const Draw& job, const Seat& seat, Floats change) {
  job.log_weights[seat.replica] += sum_lanes(change);
  return change * 0.0f;
}

FASTRBM_INLINE Seat seat_of(const Draw& job, int64_t r) {
  return job.seats ? job.seats[r] : Seat{r, r, r, job.beta_before, job.beta_after};
}

// The random words of the rows from `first` on. The last row repeats if there are too few.
FASTRBM_INLINE void words_of(const Draw& job, int64_t first, Words (&words)[kNoiseRows][kVectors]) {
  int64_t counters[kNoiseRows];
  for (int i = 0; i < kNoiseRows; ++i) {
    counters[i] = job.patch.first_row + seat_of(job, smaller(first + i, job.patch.rows - 1)).row;
  }
  random_words(job.key, job.patch.tile, counters, words);
}

// Swaps shuffle the replicas, so the hardware cannot tell whose sums come next.
FASTRBM_INLINE void prefetch_sums(const Draw& job, int64_t r) {
  if (!job.seats || r >= job.patch.rows) return;
  for (int i = 0; i < job.n_inflows; ++i) {
    const float* sums =
        static_cast<const float*>(job.inflows[i].sums) + job.seats[r].replica * kTile;
    for (int line = 0; line < kTile; line += 16) __builtin_prefetch(sums + line);
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
