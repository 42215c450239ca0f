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

// A unit and its input at both of a step's inverse temperatures.
template <class AnyRow>
struct Move {
  typename AnyRow::Unit before, after;
  float old_input, new_input;

  __device__ __forceinline__ Move(const AnyRow& row, Site site, const Step& step, float field)
      : before(row.at(site.unit, step.before[site.chain])),
        after(row.at(site.unit, step.after[site.chain])),
        old_input(step.before[site.chain] * (before.scale * field)),
        new_input(step.after[site.chain] * (after.scale * field)) {}

  // The change of log-mass. A free unit of an even layer is summed out, and its `x` is not used.
  __device__ __forceinline__ float gain(float x, bool held, bool odd) const {
    const float change = before.energy(x) - after.energy(x);
    if (odd) return change;
    const float summed_out = after.log_partition(new_input) - before.log_partition(old_input);
    return held ? change + (new_input - old_input) * x : summed_out;
  }
};

struct Outcome {
  float x, scale, gain;  // the new value, its scale in the next half-sweep, the change of log-mass
};

template <Mode kMode, class AnyRow>
__device__ __forceinline__ Outcome advance(const AnyRow& row, Site site, const Step& step,
                                           float field, float noise) {
  const bool held = row.held(site.unit), odd = row.odd();
  const float given = row.start(site.unit, held);
  if constexpr (kMode == Mode::kAnneal) {
    const Move move(row, site, step, field);
    const float drawn =
        draw(either(odd, move.before, move.after), odd ? move.old_input : move.new_input, noise);
    const float x = held ? given : drawn;
    return {x, move.after.scale, move.gain(x, held, odd)};
  } else {
    const auto own = row.own(site.unit);
    const float input = own.scale * field;
    const float x = kMode == Mode::kMeanField ? own.mean(input) : draw(own, input, noise);
    return {held ? given : x, own.scale, 0.0f};
  }
}

}  // namespace fastrbm::cuda
