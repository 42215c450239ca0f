// The parts of an energy, from whole rows of the caller's state where they lie.
#pragma once

#include "cpu/simd/in_place.h"
#include "cpu/simd/products.h"
#include "cpu/simd/strided.h"
#include "cpu/simd/units.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Float sums are handed on to a double after this many units.
constexpr int64_t kSummedUnits = 8 * kTile;

// The sum of term(row, fetch) over `count` units, for each of up to four rows: adding up the
// lanes takes little longer for four than for one. fetch(from) reads the next of those units. Lanes
// beyond the last are left out, since an infinite factor would make NaN of their zeros.
template <int Rows, class Term>
FASTRBM_INLINE void sum_along(int64_t count, const Term& term, double (&totals)[Rows]) {
  for (int r = 0; r < Rows; ++r) totals[r] = 0;
  for (int64_t at = 0; at < count;) {
    const int64_t end = smaller(at + kSummedUnits, count);
    const auto whole = [&](const float* from) { return read<Floats>(from + at); };
    Floats even[4] = {}, odd[4] = {};
    for (; at + 2 * kLanes <= end; at += kLanes) {
      FASTRBM_UNROLL
      for (int r = 0; r < Rows; ++r) even[r] += term(r, whole);
      at += kLanes;
      FASTRBM_UNROLL
      for (int r = 0; r < Rows; ++r) odd[r] += term(r, whole);
    }
    for (; at < end; at += kLanes) {
      const auto first = [&](const float* from) { return read_first(from + at, end - at); };
      const Ints kept = lanes_of((uint64_t(1) << (end - at)) - 1);
      FASTRBM_UNROLL
      for (int r = 0; r < Rows; ++r) even[r] += Floats(Ints(term(r, first)) & kept);
    }
    FASTRBM_UNROLL
    for (int r = 0; r < Rows; ++r) even[r] += odd[r];
    const Four sums = sum_each(even);
    FASTRBM_UNROLL
    for (int r = 0; r < Rows; ++r) totals[r] += sums[r];
  }
}

// The same for one row, by term(fetch).
template <class Term>
FASTRBM_INLINE double sum_along(int64_t count, const Term& term) {
  double total[1];
  sum_along(count, [&](int, auto fetch) { return term(fetch); }, total);
  return total[0];
}

// A unit that is off costs nothing, even at a bias of -inf.
double sum_biases_guarded(const float* biases, const float* x, int64_t units) {
  return sum_along(units, [&](auto fetch) {
    const Floats bias = fetch(biases), value = fetch(x);
    return (value == 0.0f) & (bias == -kInfinity) ? Floats{} : bias * value;
  });
}

template <class Unit>
void add_real_energies(const OwnEnergies job) {
  const float* parameters[Unit::kParameters];
  for (int k = 0; k < Unit::kParameters; ++k) parameters[k] = job.parameters[k];
  in_bands<4>(0, job.rows, [&](auto band, int64_t row) __attribute__((always_inline)) {
    constexpr int rows = decltype(band)::value;
    const auto energy = [&](int r, auto fetch) __attribute__((always_inline)) {
      const Unit unit = unit_from<Unit>([&](int k) { return fetch(parameters[k]); });
      return unit.energy(fetch(job.state.data + (row + r) * job.state.down));
    };
    double sums[rows];
    sum_along(job.units, energy, sums);
    FASTRBM_UNROLL
    for (int r = 0; r < rows; ++r) job.energies[row + r] += sums[r];
  });
}

void add_bit_energies(const OwnEnergies job) {
  const float* const biases = job.parameters[0];
  in_bands<4>(0, job.rows, [&](auto band, int64_t row) __attribute__((always_inline)) {
    constexpr int rows = decltype(band)::value;
    const auto x = [&](int r) { return job.state.data + (row + r) * job.state.down; };
    double sums[rows];
    sum_along(job.units, [&](int r, auto fetch) { return fetch(biases) * fetch(x(r)); }, sums);
    FASTRBM_UNROLL
    for (int r = 0; r < rows; ++r) {
      if (sums[r] != sums[r]) sums[r] = sum_biases_guarded(biases, x(r), job.units);
      job.energies[row + r] -= sums[r];
    }
  });
}

void add_energies(const OwnEnergies& given) {
  const OwnEnergies job = given;
  if (traits_of(job.kind).storage == Storage::kReal) {
    with_unit(job.kind, [&](auto tag) { add_real_energies<typename decltype(tag)::Type>(job); });
  } else {
    add_bit_energies(job);
  }
  for (int64_t r = 0; job.scale && r < job.rows; ++r) {
    const float* __restrict x = job.state.data + r * job.state.down;
    float* __restrict sent = job.sent + r * job.units;
    for (int64_t i = 0; i < job.units; ++i) sent[i] = x[i] * job.scale[i];
  }
}

// The last vector has `width` columns. Each sum adds its terms in order, 64 at a time. Inlined,
// it would have too few registers for its pointers.
template <int Rows, int Vectors>
__attribute__((noinline)) void couple_columns(const Coupling& job, int64_t row, int column,
                                              int width) {
  const StridedRows<Rows> lower(job.lower, row, job.rows);
  float* const sums = job.sums + row * kTile + column;
  const float* weights = job.weights + column;
  const int64_t pitch = job.pitch, depth = job.depth;
  for (int64_t first = 0; first < depth; first += kTile) {
    Floats total[Rows][Vectors] = {};
    for (int r = 0; job.ahead && column == 0 && r < Rows; ++r) {
      for (int line = 0; line < kTile; line += 16)
        prefetch(lower.starts[r], 4 * (job.ahead + first + line));
    }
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
FASTRBM_INLINE void couple_band(const Coupling& job, int64_t row) {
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
  if (!job.upper.data) return;
  in_bands<4>(0, job.rows, [&](auto band, int64_t row) __attribute__((always_inline)) {
    const auto term = [&](int r, auto fetch) {
      return fetch(job.sums + (row + r) * kTile) * fetch(job.upper.from(row + r, 0).data);
    };
    double products[decltype(band)::value];
    sum_along(job.width, term, products);
    FASTRBM_UNROLL
    for (int r = 0; r < band; ++r) job.energies[row + r] -= products[r];
  });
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
