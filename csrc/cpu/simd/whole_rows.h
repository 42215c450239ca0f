// The parts of an energy, from whole rows of the caller's state where they lie.
#pragma once

#include "cpu/simd/in_place.h"
#include "cpu/simd/products.h"
#include "cpu/simd/strided.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Float sums are handed on to a double after this many units.
constexpr int64_t kSummedUnits = 8 * kTile;

// The sum of term(fetch) over `count` units. fetch(from) reads the next of those. Lanes beyond the
// last unit are left out, since an infinite factor would make NaN of their zeros.
template <class Term>
FASTRBM_INLINE double sum_along(int64_t count, const Term& term) {
  double total = 0;
  for (int64_t at = 0; at < count;) {
    const int64_t end = smaller(at + kSummedUnits, count);
    const auto whole = [&](const float* from) { return read<Floats>(from + at); };
    Floats even = {}, odd = {};
    for (; at + 2 * kLanes <= end; at += kLanes) {
      even += term(whole);
      at += kLanes;
      odd += term(whole);
    }
    for (; at < end; at += kLanes) {
      const Floats rest = term([&](const float* from) { return read_first(from + at, end - at); });
      even += Floats(Ints(rest) & lanes_of((uint64_t(1) << (end - at)) - 1));
    }
    total += sum_lanes(even + odd);
  }
  return total;
}

void add_potentials(const Potentials& given) {
  const Potentials job = given;
  for (int64_t r = 0; r < job.rows; ++r) {
    const float* x = job.state.data + r * job.state.down;
    if (job.variance) {
      job.energies[r] += sum_along(job.units, [&](auto fetch) {
        const GaussianUnit<Floats> unit = {fetch(job.location), fetch(job.variance), {}};
        return unit.potential(fetch(x));
      });
      continue;
    }
    double sum = sum_along(job.units, [&](auto fetch) { return fetch(job.location) * fetch(x); });
    if (sum != sum) {
      // A unit that is off costs nothing, even at a bias of -inf.
      sum = sum_along(job.units, [&](auto fetch) {
        const Floats bias = fetch(job.location), value = fetch(x);
        return (value == 0.0f) & (bias == -kInfinity) ? Floats{} : bias * value;
      });
    }
    job.energies[r] -= sum;
  }
  for (int64_t r = 0; job.scale && r < job.rows; ++r) {
    const float* __restrict x = job.state.data + r * job.state.down;
    float* __restrict sent = job.sent + r * job.units;
    for (int64_t i = 0; i < job.units; ++i) sent[i] = x[i] * job.scale[i];
  }
}

// The last vector has `width` columns. Each sum adds its terms in order, 64 at a time.
template <int Rows, int Vectors>
FASTRBM_INLINE void couple_columns(const Coupling& job, int64_t row, int column, int width) {
  const StridedRows<Rows> lower(job.lower, row, job.rows);
  float* const sums = job.sums + row * kTile + column;
  const float* weights = job.weights + column;
  const int64_t pitch = job.pitch, depth = job.depth;
  for (int64_t first = 0; first < depth; first += kTile) {
    Floats total[Rows][Vectors] = {};
    for (int64_t k = first, end = smaller(first + kTile, depth); k < end; ++k, weights += pitch) {
      Floats run[Vectors];
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v)
        run[v] = read_first(weights + v * kLanes, v + 1 < Vectors ? kLanes : width);
      FASTRBM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats value = splat(lower.starts[r][k]);
        FASTRBM_UNROLL
        for (int v = 0; v < Vectors; ++v) total[r][v] = fma(value, run[v], total[r][v]);
      }
    }
    FASTRBM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* at = sums + r * kTile + v * kLanes;
        write(at, first ? read<Floats>(at) + total[r][v] : total[r][v]);
      }
    }
  }
}

template <int Rows>
void couple_band(const Coupling& given, int64_t row) {
  const Coupling job = given;
  constexpr int kWide = vectors_for(Rows);
  int column = 0;
  for (; column + kWide * kLanes <= job.width; column += kWide * kLanes)
    couple_columns<Rows, kWide>(job, row, column, kLanes);
  in_vectors<kWide>(job.width - column, [&](auto vectors, int last) __attribute__((always_inline)) {
    couple_columns<Rows, decltype(vectors)::value>(job, row, column, last);
  });
}

void couple(const Coupling& given) {
  const Coupling job = given;
  in_bands<kProductRows>(
      0, job.rows, [&](auto band, int64_t row) { couple_band<decltype(band)::value>(job, row); });
  for (int64_t r = 0; job.upper.data && r < job.rows; ++r) {
    const float *sums = job.sums + r * kTile, *upper = job.upper.data + r * job.upper.down;
    job.energies[r] -= sum_along(job.width, [&](auto fetch) { return fetch(sums) * fetch(upper); });
  }
}

// Runs along four rows of weights at a time, where a tile would take a short run from every row.
double couple_lone(const float* lower, int64_t depth, const float* weights, int64_t pitch,
                   const float* upper, int64_t width) {
  double total = 0;
  in_bands<4>(0, depth, [&](auto band, int64_t first) {
    const float* const row = weights + first * pitch;
    total += sum_along(width, [&](auto fetch) {
      Floats sum = {};
      FASTRBM_UNROLL
      for (int k = 0; k < decltype(band)::value; ++k)
        sum = fma(splat(lower[first + k]), fetch(row + k * pitch), sum);
      return sum * fetch(upper);
    });
  });
  return total;
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
