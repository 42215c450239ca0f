// The arithmetic of one unit. `Real` is a float or a vector of floats.
#pragma once

#include "common/attributes.h"

namespace fastrbm {

enum class Kind { kBernoulli = 0, kGaussian = 1, kSpin = 2, kCategorical = 3 };

constexpr float kLogTwoPi = 1.8378770664093453f;

// A Bernoulli unit with logit a and 24 random bits k fires where `lhs < rhs`. This is
// (k + 1/2) / 2^24 < sigmoid(a) without a division; neither side's factor is ever zero,
// so a logit of -inf never fires and +inf always does.
template <class Real>
struct FiringTest {
  Real lhs, rhs;
};

template <class Real>
FASTRBM_INLINE FiringTest<Real> firing_test(Real k, Real exp_minus_logit) {
  return {(k + 0.5f) * exp_minus_logit, 16777216.0f - k};
}

template <class Real>
struct GaussianUnit {
  Real mean, variance, scale;

  FASTRBM_INLINE Real potential(Real x) const { return 0.5f * (x - mean) * (x - mean) / variance; }

  // The mean given `input`, the scaled sum over the unit's neighbours.
  FASTRBM_INLINE Real expectation(Real input) const { return mean + variance * input; }

  // log of the integral of exp(input * x - potential(x)), less log(2 pi variance) / 2.
  FASTRBM_INLINE Real log_tilt(Real input) const {
    return input * (mean + 0.5f * variance * input);
  }
};

// The unit at inverse temperature beta on the way from (base_mean, base_variance).
// Even layers interpolate the variance and keep scale * variance (Cho, Raiko and Ilin's family).
// Odd layers interpolate the precision and keep their scale, so that the sums they send to the
// even layers do not depend on beta. Either way a proper model stays proper along the path.
template <class Real>
FASTRBM_INLINE GaussianUnit<Real> tempered(GaussianUnit<Real> unit, Real base_mean,
                                           Real base_variance, float beta, bool odd) {
  const float rest = 1.0f - beta;
  const Real mean = beta * unit.mean + rest * base_mean;
  if (odd) return {mean, 1.0f / (beta / unit.variance + rest / base_variance), unit.scale};
  const Real variance = beta * unit.variance + rest * base_variance;
  return {mean, variance, unit.scale * unit.variance / variance};
}

}  // namespace fastrbm
