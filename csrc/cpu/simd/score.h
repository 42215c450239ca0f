// A patch's share of the energy: its own energy and its coupling to the layer below.
#pragma once

#include "cpu/simd/units.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// A unit that is off costs nothing, even at a bias of -inf.
FASTRBM_INLINE Floats bit_energy(Floats bias, Floats x) {
  return (x == 0.0f) & (bias == -kInfinity) ? Floats{} : -bias * x;
}

// The units' own energies are energy(v, x).
template <class Energy>
FASTRBM_INLINE Floats given_energy(PatchView& view, int64_t r, const Row& input,
                                   const Energy& energy) {
  view.prefetch_state(r + kRowsAhead);
  const Span x = view.state(r);
  Floats total = {};
  for (int v = 0; v < kVectors; ++v)
    total += lanes_at(view.valid, v) ? energy(v, x[v]) - input[v] * x[v] : Floats{};
  return total;
}

// The same for bits or spins that have no layer below.
FASTRBM_INLINE Floats own_energy(DiscreteView& view, int64_t r) {
  const Span x = view.leading_state(r), bias = view.bias(r);
  Floats total = {};
  FASTRBM_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    if (v == view.vectors) break;
    total += bit_energy(bias[v], x[v]);
  }
  return total;
}

// Rows go through each stage this many at a time, so that their long chains overlap.
constexpr int kScoredRows = 8;

template <int Vectors>
FASTRBM_INLINE void gather_input(const Score& job, PatchView& view, int64_t r,
                                 Floats (&input)[Vectors]) {
  view.gather(job.below, job.below ? 1 : 0, {r, r, r, 1, 1}, input);
  const Span scale = view.scale(r);
  for (int v = 0; v < Vectors; ++v) input[v] *= scale[v];
}

// Only the first `Vectors` of a row hold units.
template <int Vectors>
void add_bernoulli_free_energies(const Score& job, DiscreteView& view, int64_t first, int rows) {
  Floats logits[kScoredRows][Vectors], smalls[kScoredRows * Vectors + kInStep];
  Floats linear[kScoredRows], products[kScoredRows];
  for (int i = 0; i < rows; ++i) {
    Floats input[Vectors];
    gather_input(job, view, first + i, input);
    const Span bias = view.bias(first + i);
    for (int v = 0; v < Vectors; ++v) {
      logits[i][v] = input[v] + bias[v];
      if (view.width < Vectors * kLanes)
        logits[i][v] = lanes_at(view.valid, v) ? logits[i][v] : splat(-kInfinity);
      smalls[i * Vectors + v] = minus_abs(logits[i][v]);
    }
  }
  for (int i = 0; i < kInStep; ++i) smalls[rows * Vectors + i] = Floats{};
  for (int at = 0; at < rows * Vectors; at += kInStep)
    exp_each(reinterpret_cast<Floats(&)[kInStep]>(smalls[at]));
  for (int i = 0; i < rows; ++i) {
    const Floats* small = smalls + i * Vectors;
    linear[i] = Floats{}, products[i] = splat(1.0f);
    for (int v = 0; v < Vectors; ++v) {
      linear[i] += max(logits[i][v], Floats{});
      products[i] = fma(products[i], small[v], products[i]);
    }
    if (!view.layer.out) continue;
    Row means;
    for (int v = 0; v < Vectors; ++v) {
      // Zero beyond the limit, as in mean field: a product of two such means would be denormal.
      const Floats least = logits[i][v] < -kLogitLimit ? Floats{} : small[v];
      means[v] = (logits[i][v] > 0.0f ? splat(1.0f) : least) / (1.0f + small[v]);
    }
    view.output(first + i, means);
  }
  for (int i = 0; i < rows; ++i) job.energies[first + i] -= sum_lanes(linear[i] + log(products[i]));
}

template <class Unit>
void score_real(const Score& job) {
  PatchView view(job.patch);
  UnitReader<Unit> units(view.layer.parameters, job.patch);
  for (int64_t r = 0; r < job.patch.rows; ++r) {
    Row input, means;
    gather_input(job, view, r, input);
    const UnitSpan<Unit> row = units(r);
    if (!job.summed_out) {
      const auto energy = [&](int v, Floats x) { return row.at(v).energy(x); };
      job.energies[r] += sum_lanes(given_energy(view, r, input, energy));
      continue;
    }
    Floats total = {};
    for (int v = 0; v < view.vectors; ++v) {
      const Unit unit = row.at(v);
      const Floats log_partition = unit.log_partition(input[v]);
      if (view.layer.out) means[v] = unit.mean(input[v]);
      total -= lanes_at(view.valid, v) ? log_partition : Floats{};
    }
    job.energies[r] += sum_lanes(total);
    if (view.layer.out) view.output(r, means);
  }
}

FASTRBM_INLINE Floats spin_free_energy(DiscreteView& view, int64_t r, const Row& input,
                                       Row& means) {
  const Span bias = view.bias(r);
  Floats total = {};
  for (int v = 0; v < kVectors; ++v) {
    const Floats field = input[v] + bias[v];
    total -= lanes_at(view.valid, v) ? abs(field) + log1p(exp(minus_abs(field + field))) : Floats{};
    means[v] = tanh(field);
  }
  return total;
}

void score(const Score& job) {
  if (job.patch.layer->is_real()) {
    return with_unit(job.patch.layer->kind,
                     [&](auto tag) { score_real<typename decltype(tag)::Type>(job); });
  }
  DiscreteView view(job.patch);
  const int64_t rows = job.patch.rows;
  if (job.summed_out && view.layer.kind == Kind::kBernoulli) {
    const auto add = view.width <= kTile / 4   ? add_bernoulli_free_energies<kVectors / 4>
                     : view.width <= kTile / 2 ? add_bernoulli_free_energies<kVectors / 2>
                                               : add_bernoulli_free_energies<kVectors>;
    for (int64_t r = 0; r < rows; r += kScoredRows) {
      add(job, view, r, int(smaller(kScoredRows, rows - r)));
    }
    return;
  }
  for (int64_t r = 0; r < rows; ++r) {
    if (!job.below) {
      view.prefetch_state(r + kRowsAhead);
      job.energies[r] += sum_lanes(own_energy(view, r));
      continue;
    }
    Row input, means;
    gather_input(job, view, r, input);
    if (!job.summed_out) {
      const auto energy = [bias = view.bias(r)](int v, Floats x) { return bit_energy(bias[v], x); };
      job.energies[r] += sum_lanes(given_energy(view, r, input, energy));
      continue;
    }
    job.energies[r] += sum_lanes(spin_free_energy(view, r, input, means));
    if (view.layer.out) view.output(r, means);
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
