// Real units with the energy (x - location)^2 / (2 variance).
#pragma once

#include "common/units/unit.h"

namespace fastrbm {

constexpr float kLogTwoPi = 1.8378770664093453f;

template <class Math>
struct Gaussian {
  using Real = typename Math::Real;
  static constexpr Kind kKind = Kind::kGaussian;
  static constexpr int kParameters = 2;
  static constexpr uint32_t kPositive = 0b10;
  static constexpr Noise kNoise = Noise::kNormal;
  static constexpr bool kNeedsInput = false;

  Real location, variance, deviation, scale;

  static FASTRBM_INLINE Gaussian of(const Real* parameters, Real scale) {
    return {parameters[0], parameters[1], Math::sqrt(parameters[1]), scale};
  }

  FASTRBM_INLINE void parameters(Real* out) const { out[0] = location, out[1] = variance; }

  FASTRBM_INLINE Real energy(Real x) const {
    return 0.5f * (x - location) * (x - location) / variance;
  }

  FASTRBM_INLINE Real slope(Real x) const { return (x - location) * (1.0f / variance); }

  FASTRBM_INLINE Real log_varying(Real input) const {
    return input * (location + 0.5f * variance * input);
  }
  FASTRBM_INLINE Real log_constant_over(const Gaussian& other) const {
    return 0.5f * Math::log(variance / other.variance);
  }
  FASTRBM_INLINE Real log_partition(Real input) const {
    return log_varying(input) + 0.5f * (Math::log(variance) + kLogTwoPi);
  }

  FASTRBM_INLINE Real mean(Real input) const { return location + variance * input; }

  FASTRBM_INLINE Real sample(Real input, Real normal) const {
    return Math::fma(deviation, normal, mean(input));
  }

  FASTRBM_INLINE Real widest() const { return deviation; }

  // Even layers interpolate the variance and keep scale * variance (Cho, Raiko and Ilin's family).
  // Odd layers interpolate the precision and keep their scale, so that the sums they send to the
  // even layers do not depend on beta. Either way a proper model stays proper along the path.
  FASTRBM_INLINE Gaussian tempered(const Real* base, float beta, bool odd) const {
    const float rest = 1.0f - beta;
    const Real moved[] = {
        beta * location + rest * base[0],
        odd ? 1.0f / (beta / variance + rest / base[1]) : beta * variance + rest * base[1]};
    return of(moved, odd ? scale : scale * variance / moved[1]);
  }

  FASTRBM_INLINE void statistics(Real x, Real* out) const {
    out[0] = slope(x);
    out[1] = 0.5f * out[0] * out[0];
  }

  FASTRBM_INLINE void mean_statistics(Real mean, Real, Real* out) const {
    statistics(mean, out);
    out[1] += 0.5f / variance;
  }
};

}  // namespace fastrbm
