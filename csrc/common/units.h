// The kinds of unit. A new real kind is a header in units/, and an entry in `RealKinds`.
#pragma once

#include "common/units/drelu.h"
#include "common/units/gaussian.h"
#include "common/units/relu.h"

namespace fastrbm {

template <class... Units>
struct Kinds {};

template <class Math>
using RealKinds = Kinds<Gaussian<Math>, DReLU<Math>, ReLU<Math>>;

template <class Unit>
struct Tag {
  using Type = Unit;
};

#if defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
template <class Visit, class First, class... Rest>
FASTRBM_INLINE auto visit_among(Kinds<First, Rest...>, Kind kind, Visit&& visit) {
  if constexpr (sizeof...(Rest) > 0) {
    if (kind != First::kKind) return visit_among(Kinds<Rest...>{}, kind, visit);
  }
  return visit(Tag<First>{});
}

// Returns visit(Tag<the struct of this kind>{}). The kind must be real.
template <class Math, class Visit>
FASTRBM_INLINE auto visit_real(Kind kind, Visit&& visit) {
  return visit_among(RealKinds<Math>{}, kind, visit);
}

// For what is known of a kind without arithmetic.
struct NoMath {
  using Real = float;
};

template <class... Units>
FASTRBM_INLINE constexpr Traits traits_among(Kinds<Units...>, Kind kind) {
  Traits traits = {};
  ((traits = kind == Units::kKind ? Traits{Units::kParameters, Units::kPositive, Units::kNoise,
                                           Storage::kReal, Units::kNeedsInput}
                                  : traits),
   ...);
  return traits;
}

FASTRBM_INLINE constexpr Traits traits_of(Kind kind) {
  if (kind == Kind::kBernoulli || kind == Kind::kSpin) return {1, 0, Noise::kBits, Storage::kBit};
  if (kind == Kind::kCategorical) return {1, 0, Noise::kBits, Storage::kIndex};
  return traits_among(RealKinds<NoMath>{}, kind);
}

template <class... Units>
FASTRBM_INLINE constexpr int most_parameters(Kinds<Units...>) {
  int most = 1;
  ((most = Units::kParameters > most ? Units::kParameters : most), ...);
  return most;
}

constexpr int kMostParameters = most_parameters(RealKinds<NoMath>{});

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

}  // namespace fastrbm
