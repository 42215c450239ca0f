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

FASTRBM_INLINE Floats bernoulli_free_energy(PatchView& view, int64_t r, const Row& input,
                                            Row& means) {
  const Span bias = view.location(r);
  Floats linear = {}, product = splat(1.0f);
  for (int v = 0; v < kVectors; ++v) {
    const Floats logit = lanes_at(view.valid, v) ? bias[v] + input[v] : splat(-kInfinity);
    const Floats small = exp(minus_abs(logit));
    linear += max(logit, Floats{});
    product = fma(product, small, product);
    means[v] = (logit > 0.0f ? splat(1.0f) : small) / (1.0f + small);
  }
  return -(linear + log(product));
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

void score(const Score& job) {
  PatchView view(job.patch);
  for (int64_t r = 0; r < job.patch.rows; ++r) {
    Row input, means;
    view.gather(job.below, job.below ? 1 : 0, {r, r, r, 1, 1}, input);
    const Span scale = view.scale(r);
    for (int v = 0; v < kVectors; ++v) input[v] *= scale[v];
    if (!job.summed_out) {
      job.energies[r] += sum_lanes(given_energy(view, r, input));
      continue;
    }
    job.energies[r] += sum_lanes(view.layer.kind == Kind::kGaussian
                                     ? gaussian_free_energy(view, r, input, means)
                                     : bernoulli_free_energy(view, r, input, means));
    if (view.layer.out) view.output(r, means);
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
