// From a patch's sums to the means of its free units: half a sweep of mean field.
#pragma once

#include "cpu/simd/functions.h"
#include "cpu/simd/patch.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Exactly 0 and 1 beyond the limit, so that an infinite bias fixes its unit.
FASTRBM_INLINE Floats sigmoid(Floats logit) {
  return logit < -kLogitLimit ? Floats{} : 1.0f / (1.0f + exp(limited(-logit)));
}

bool relax(const Draw& job) {
  PatchView view(job.patch);
  const bool gaussian = view.layer.kind == Kind::kGaussian;
  const int vectors = (view.width + kLanes - 1) / kLanes;
  Floats check = {};
  Row x = {};
  for (int64_t r = 0; r < job.patch.rows; ++r) {
    const Seat seat = {r, r, r, 1, 1};
    const uint64_t held = view.held(r), free = view.valid & ~held;
    const Span location = view.location(r), variance = view.variance(r), scale = view.scale(r);
    Row field;
    view.gather(job.inflows, job.n_inflows, seat, field);
    for (int v = 0; v < vectors; ++v) {
      const Floats input = scale[v] * field[v];
      x[v] = gaussian ? GaussianUnit<Floats>{location[v], variance[v], {}}.expectation(input)
                      : sigmoid(location[v] + input);
      if (~free) x[v] = lanes_at(free, v) ? x[v] : Floats{};
      check += x[v] * 0.0f;
    }
    view.restore_held(seat, held, x);
    view.emit(job.sinks, seat, x, scale);
  }
  return !bits_of(check != check);
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
