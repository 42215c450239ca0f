// What one step of a sweep does to a unit, given its field.
#pragma once

#include "cuda/tile.h"

namespace fastrbm::cuda {

enum class Mode { kGibbs, kMeanField, kAnneal };

struct Step {
  Key key;
  float before[2], after[2];  // each chain's inverse temperatures
  bool first;
  bool final_half = false;  // whose messages nothing reads
};

__device__ __forceinline__ float read_beta(const Problem& problem, const float* beta) {
  const float value = __ldg(beta);
  return require(value >= 0.0f && value <= 1.0f, value, problem, Fault::kBetas, 0);
}

// A unit and its tilt at both of a step's inverse temperatures.
template <bool kGaussian>
struct Move {
  Unit before, after;
  float old_tilt, new_tilt;

  template <class AnyRow>
  __device__ __forceinline__ Move(const AnyRow& row, Site site, const Step& step, float field)
      : before(row.at(site.unit, step.before[site.chain])),
        after(row.at(site.unit, step.after[site.chain])),
        old_tilt(step.before[site.chain] * (before.scale * field)),
        new_tilt(step.after[site.chain] * (after.scale * field)) {}

  // The change of log-mass. A free unit of an even layer is summed out, and its `x` is not used.
  __device__ __forceinline__ float gain(float x, bool held, bool odd) const {
    const float change = potential(before, x, kGaussian) - potential(after, x, kGaussian);
    if (odd) return change;
    const float summed_out =
        log_partition(after, new_tilt, kGaussian) - log_partition(before, old_tilt, kGaussian);
    return held ? change + (new_tilt - old_tilt) * x : summed_out;
  }
};

struct Outcome {
  float x, scale, gain;  // the new value, its scale in the next half-sweep, the change of log-mass
};

template <Mode kMode, class AnyRow>
__device__ __forceinline__ Outcome advance(const AnyRow& row, Site site, const Step& step,
                                           float field, float noise) {
  constexpr bool kGaussian = AnyRow::kIsGaussian;
  const bool held = row.held(site.unit), odd = row.odd();
  const float given = row.start(site.unit, held);
  if constexpr (kMode == Mode::kAnneal) {
    const Move<kGaussian> move(row, site, step, field);
    const Unit now = {odd ? move.before.mean : move.after.mean,
                      odd ? move.before.variance : move.after.variance, 1.0f};
    const float drawn = draw(now, odd ? move.old_tilt : move.new_tilt, noise, kGaussian);
    const float x = held ? given : drawn;
    return {x, move.after.scale, move.gain(x, held, odd)};
  } else {
    const Unit own = row.own(site.unit);
    const float x = kMode == Mode::kMeanField ? expectation(own, own.scale * field, kGaussian)
                                              : draw(own, own.scale * field, noise, kGaussian);
    return {held ? given : x, own.scale, 0.0f};
  }
}

}  // namespace fastrbm::cuda
