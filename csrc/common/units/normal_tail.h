// A standard normal beyond a cut. Its excess over the cut is never found as a difference, so it
// keeps its accuracy however far out the cut is.
#pragma once

#include "common/units/unit.h"

namespace fastrbm {

// Both return x if it is NaN.
template <class Real>
FASTRBM_INLINE Real at_least(Real x, float limit) {
  return x < limit ? limit - Real{} : x;
}

template <class Real>
FASTRBM_INLINE Real at_most(Real x, float limit) {
  return x > limit ? limit - Real{} : x;
}

// For a cut that is not negative. Laplace's continued fraction is
//   hazard = cut + excess,  excess = 1 / (cut + rest).
template <class Math>
struct UpperTail {
  using Real = typename Math::Real;
  Real hazard;  // the density at the cut, over the mass beyond it
  Real excess;  // the mean excess
  Real rest;    // the mean square of the excess, over its mean

  static FASTRBM_INLINE UpperTail of(Real cut) {
    // A minimax fit of `rest` on all cuts, with relative error 1.2e-7.
    const Real t = at_most(cut, 1e6f);
    const Real above =
        series(t, 1.25331428f, 0.7916223f, 0.25427163f, 0.0462237788f, 0.00422517059f);
    const Real below =
        series(t, 1.0f, 0.974082944f, 0.465631548f, 0.133459801f, 0.0231120364f, 0.00211258505f);
    const Real excess = below / Math::fma(cut, below, above);
    return {cut + excess, excess, above / below};
  }

  // The excess that has the share exp(-depth) of this tail beyond it. The depth is the integral of
  // the hazard, whose slope rises from hazard * excess to 1. A fitted slope between the two is good
  // to 1.4%, and a step of Halley's method then to 5e-7.
  FASTRBM_INLINE Real excess_at(Real cut, Real depth) const {
    const Real first = hazard * excess, twice_risen = at_most(series(depth, 0.5f, 0.04f), 1.3f);
    const Real twice_slope = Math::fma(twice_risen, 1.0f - first, first + first);
    const Real guess =
        2.0f * depth / (hazard + Math::sqrt(Math::fma(twice_slope, depth, hazard * hazard)));
    const UpperTail there = of(cut + guess);
    const Real error =
        Math::fma(guess, cut + 0.5f * guess, Math::log(there.hazard / hazard)) - depth;
    return guess - error / (there.hazard - 0.5f * error * there.excess);
  }

 private:
  template <class... Rest>
  static FASTRBM_INLINE Real series(Real x, float constant, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return constant - Real{};
    } else {
      return Math::fma(series(x, rest...), x, constant - Real{});
    }
  }
};

// For any cut. The integral of exp(-cut * e - e^2 / 2) over the excess e is mass * exp(exponent()).
template <class Math>
struct NormalTail {
  using Real = typename Math::Real;
  Real cut, mass;
  Real density;           // exp(-cut^2 / 2)
  UpperTail<Math> outer;  // beyond |cut|

  static constexpr float kRootTwoPi = 2.5066282746f;

  static FASTRBM_INLINE NormalTail of(Real cut) {
    const UpperTail<Math> outer = UpperTail<Math>::of(Math::abs(cut));
    const Real density = Math::exp(-0.5f * cut * cut), ratio = 1.0f / outer.hazard;
    return {cut, cut < 0.0f ? kRootTwoPi - density * ratio : ratio, density, outer};
  }

  template <class Mask>
  static FASTRBM_INLINE NormalTail select(Mask first, const NormalTail& a, const NormalTail& b) {
    return {first ? a.cut : b.cut,
            first ? a.mass : b.mass,
            first ? a.density : b.density,
            {first ? a.outer.hazard : b.outer.hazard, first ? a.outer.excess : b.outer.excess,
             first ? a.outer.rest : b.outer.rest}};
  }

  FASTRBM_INLINE Real exponent() const { return 0.5f * at_most(cut, 0.0f) * cut; }
  FASTRBM_INLINE Real mean() const { return cut < 0.0f ? density / mass - cut : outer.excess; }
  FASTRBM_INLINE Real mean_square() const {
    return cut < 0.0f ? 1.0f - cut * mean() : outer.excess * outer.rest;
  }

  // The excess with these shares of the tail before it and beyond it. They add up to 1, and both
  // are given as either can be tiny. Under a negative cut, the search starts from the normal's
  // peak and goes towards the lighter end.
  FASTRBM_INLINE Real quantile(Real before, Real beyond) const {
    const auto has_peak = cut < 0.0f;
    const Real lower = Math::fma(before, mass, density / outer.hazard), upper = beyond * mass;
    const Real share = has_peak ? (lower < upper ? lower : upper) * (2.0f / kRootTwoPi) : beyond;
    const UpperTail<Math> start = {has_peak ? 2.0f / kRootTwoPi - Real{} : outer.hazard,
                                   has_peak ? 2.0f / kRootTwoPi - Real{} : outer.excess, Real{}};
    const Real way = start.excess_at(at_least(cut, 0.0f), -Math::log(at_least(share, 1e-18f)));
    return at_least(has_peak ? (lower < upper ? -way : way) - cut : way, 0.0f);
  }
};

}  // namespace fastrbm
