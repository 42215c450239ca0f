// A patch's share of the energy: its own potential and its coupling to the layer below.
#pragma once

#include "cpu/simd/functions.h"
#include "cpu/simd/patch.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

FASTRBM_INLINE Floats given_energy(PatchView& view, int64_t r, const Row& input) {
  const Span x = view.state(r), location = view.location(r), variance = view.variance(r);
  Floats total = {};
  for (int v = 0; v < kVectors; ++v) {
    // A unit that is off costs nothing, even at a bias of -inf.
    const Floats potential =
        view.layer.kind == Kind::kGaussian
            ? GaussianUnit<Floats>{location[v], variance[v], {}}.potential(x[v])
            : ((x[v] == 0.0f) & (location[v] == -kInfinity) ? Floats{} : -location[v] * x[v]);
    total += lanes_at(view.valid, v) ? potential - input[v] * x[v] : Floats{};
  }
  return total;
}

// The same for bits or spins that have no layer below.
FASTRBM_INLINE Floats own_energy(PatchView& view, int64_t r) {
  const Span x = view.leading_state(r), bias = view.location(r);
  Floats total = {};
  FASTRBM_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    if (v == view.vectors) break;
    total -= (x[v] == 0.0f) & (bias[v] == -kInfinity) ? Floats{} : bias[v] * x[v];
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
void add_bernoulli_free_energies(const Score& job, PatchView& view, int64_t first, int rows) {
  Floats logits[kScoredRows][Vectors], smalls[kScoredRows * Vectors + kInStep];
  Floats linear[kScoredRows], products[kScoredRows];
  for (int i = 0; i < rows; ++i) {
    Floats input[Vectors];
    gather_input(job, view, first + i, input);
    const Span bias = view.location(first + i);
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

FASTRBM_INLINE Floats gaussian_free_energy(PatchView& view, int64_t r, const Row& input,
                                           Row& means) {
  const Span mean = view.location(r), variance = view.variance(r);
  Floats total = {};
  for (int v = 0; v < kVectors; ++v) {
    const GaussianUnit<Floats> unit = {mean[v], variance[v], {}};
    const Floats log_partition = unit.log_tilt(input[v]) + 0.5f * (log(variance[v]) + kLogTwoPi);
    total -= lanes_at(view.valid, v) ? log_partition : Floats{};
    means[v] = unit.expectation(input[v]);
  }
  return total;
}

FASTRBM_INLINE Floats spin_free_energy(PatchView& view, int64_t r, const Row& input, Row& means) {
  const Span bias = view.location(r);
  Floats total = {};
  for (int v = 0; v < kVectors; ++v) {
    const Floats field = input[v] + bias[v];
    total -= lanes_at(view.valid, v) ? abs(field) + log1p(exp(minus_abs(field + field))) : Floats{};
    means[v] = tanh(field);
  }
  return total;
}

void score(const Score& job) {
  PatchView view(job.patch);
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
    if (!job.below && view.layer.kind != Kind::kGaussian) {
      view.prefetch_state(r + kRowsAhead);
      job.energies[r] += sum_lanes(own_energy(view, r));
      continue;
    }
    Row input, means;
    gather_input(job, view, r, input);
    if (!job.summed_out) {
      view.prefetch_state(r + kRowsAhead);
      job.energies[r] += sum_lanes(given_energy(view, r, input));
      continue;
    }
    job.energies[r] +=
        sum_lanes(view.layer.kind == Kind::kSpin ? spin_free_energy(view, r, input, means)
                                                 : gaussian_free_energy(view, r, input, means));
    if (view.layer.out) view.output(r, means);
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
