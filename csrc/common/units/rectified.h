// Units that are a part of a Gaussian on one side of zero, or on each. A side has the energy
// precision * x^2 / 2 - bias * x, so that sqrt(precision) |x| is a normal's excess over a cut.
#pragma once

#include "common/units/normal_tail.h"

namespace fastrbm {

// Side 0 is the positive one. The parameters are each side's bias, and then each side's precision.
template <class Math, int kNumber, int kSides>
struct Rectified {
  using Real = typename Math::Real;
  static constexpr Kind kKind = Kind(kNumber);
  static constexpr int kParameters = 2 * kSides;
  static constexpr uint32_t kPositive = ((1u << kSides) - 1) << kSides;
  static constexpr Noise kNoise = Noise::kUniform;
  static constexpr bool kNeedsInput = true;

  Real bias[kSides], precision[kSides];
  Real step[kSides];  // the value of x for each unit of excess
  Real scale;

  static FASTRBM_INLINE Rectified of(const Real* parameters, Real scale) {
    Rectified unit;
    FASTRBM_UNROLL
    for (int s = 0; s < kSides; ++s) {
      unit.bias[s] = parameters[s];
      unit.precision[s] = parameters[kSides + s];
      unit.step[s] = (s ? -1.0f : 1.0f) / Math::sqrt(unit.precision[s]);
    }
    unit.scale = scale;
    return unit;
  }

  FASTRBM_INLINE void parameters(Real* out) const {
    FASTRBM_UNROLL
    for (int s = 0; s < kSides; ++s) out[s] = bias[s], out[kSides + s] = precision[s];
  }

  FASTRBM_INLINE Real energy(Real x) const {
    const Real below = kSides == 2 ? side_energy(kSides - 1, x) : __builtin_huge_valf() - Real{};
    return x < 0.0f ? below : side_energy(0, x);
  }

  FASTRBM_INLINE Real slope(Real x) const {
    return x < 0.0f ? precision[kSides - 1] * x - bias[kSides - 1] : precision[0] * x - bias[0];
  }

  FASTRBM_INLINE Real log_varying(Real input) const { return log_partition(input); }
  FASTRBM_INLINE Real log_constant_over(const Rectified&) const { return Real{}; }
  FASTRBM_INLINE Real log_partition(Real input) const {
    const Parts parts = parts_of(input);
    return parts.exponent + Math::log(parts.mass);
  }

  FASTRBM_INLINE Real mean(Real input) const {
    Real means[kParameters];
    mean_statistics(Real{}, input, means);
    return kSides == 2 ? means[0] + means[1] : means[0];
  }

  // The inverse of the distribution function.
  FASTRBM_INLINE Real sample(Real input, Real uniform) const {
    const Parts parts = parts_of(input);
    const Real rest = 1.0f - uniform;
    if constexpr (kSides == 1) {
      return step[0] * parts.tails[0].quantile(uniform, rest);
    } else {
      // How far the number is from the one that gives 0, as measured from the nearer end.
      const Real gap = uniform < 0.5f ? uniform - parts.shares[1] : parts.shares[0] - rest;
      const auto low = gap < 0.0f;
      const Real inverse = 1.0f / (low ? parts.shares[1] : parts.shares[0]);
      const Tail tail = Tail::select(low, parts.tails[1], parts.tails[0]);
      return (low ? step[1] : step[0]) *
             tail.quantile(Math::abs(gap) * inverse, (low ? uniform : rest) * inverse);
    }
  }

  FASTRBM_INLINE Real widest() const {
    return step[0] < -step[kSides - 1] ? -step[kSides - 1] : step[0];
  }

  FASTRBM_INLINE Rectified tempered(const Real* base, float beta, bool) const {
    Real moved[kParameters];
    FASTRBM_UNROLL
    for (int s = 0; s < kSides; ++s) {
      moved[s] = beta * bias[s] + (1.0f - beta) * base[s];
      moved[kSides + s] = beta * precision[s] + (1.0f - beta) * base[kSides + s];
    }
    return of(moved, scale);
  }

  FASTRBM_INLINE void statistics(Real x, Real* out) const {
    FASTRBM_UNROLL
    for (int s = 0; s < kSides; ++s) {
      out[s] = s ? at_most(x, 0.0f) : at_least(x, 0.0f);
      out[kSides + s] = -0.5f * out[s] * out[s];
    }
  }

  FASTRBM_INLINE void mean_statistics(Real, Real input, Real* out) const {
    const Parts parts = parts_of(input);
    FASTRBM_UNROLL
    for (int s = 0; s < kSides; ++s) {
      const Real weighed = parts.shares[s] * step[s];
      out[s] = weighed * parts.tails[s].mean();
      out[kSides + s] = -0.5f * weighed * step[s] * parts.tails[s].mean_square();
    }
  }

 private:
  using Tail = NormalTail<Math>;

  // The sides given an input. The partition function is mass * exp(exponent).
  struct Parts {
    Tail tails[kSides];
    Real shares[kSides], mass, exponent;
  };

  FASTRBM_INLINE Real side_energy(int s, Real x) const {
    return x * (0.5f * precision[s] * x - bias[s]);
  }

  FASTRBM_INLINE Parts parts_of(Real input) const {
    const Tail plus = Tail::of(-(input + bias[0]) * step[0]);
    if constexpr (kSides == 1) {
      return {{plus}, {1.0f - Real{}}, step[0] * plus.mass, plus.exponent()};
    } else {
      const Tail minus = Tail::of(-(input + bias[1]) * step[1]);
      const Real lead = plus.exponent() - minus.exponent(), odds = Math::exp(-Math::abs(lead));
      const Real above = step[0] * plus.mass, below = -step[1] * minus.mass;
      const Real high = lead < 0.0f ? odds * above : above;
      const Real low = lead < 0.0f ? below : odds * below;
      const Real mass = high + low, inverse = 1.0f / mass;
      return {{plus, minus},
              {high * inverse, low * inverse},
              mass,
              lead < 0.0f ? minus.exponent() : plus.exponent()};
    }
  }
};

}  // namespace fastrbm
