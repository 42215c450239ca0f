// The real kinds of common/units.h on vectors, and a patch's parameters as such units.
#pragma once

#include "cpu/simd/functions.h"
#include "cpu/simd/patch.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

struct VectorMath {
  using Real = Floats;
  static FASTRBM_INLINE Real fma(Real a, Real b, Real c) { return FASTRBM_ISA::fma(a, b, c); }
  static FASTRBM_INLINE Real abs(Real x) { return FASTRBM_ISA::abs(x); }
  static FASTRBM_INLINE Real sqrt(Real x) { return FASTRBM_ISA::sqrt(x); }
  // The vector logarithm takes its argument apart, which would make a number of a NaN.
  static FASTRBM_INLINE Real log(Real x) { return fma(x, Real{}, FASTRBM_ISA::log(x)); }
  static FASTRBM_INLINE Real exp(Real x) { return FASTRBM_ISA::exp(max(x, splat(-kLogitLimit))); }
};

// Returns visit(Tag<the kind's struct>{}).
template <class Visit>
FASTRBM_INLINE auto with_unit(Kind kind, const Visit& visit) {
  return visit_real<VectorMath>(kind, visit);
}

// A unit whose parameter k is parameter(k).
template <class Unit, class Parameter>
FASTRBM_INLINE Unit unit_from(const Parameter& parameter, Floats scale = Floats{}) {
  Floats values[Unit::kParameters];
  FASTRBM_UNROLL
  for (int k = 0; k < Unit::kParameters; ++k) values[k] = parameter(k);
  return Unit::of(values, scale);
}

// One row of a tile's parameters.
template <class Unit>
struct UnitSpan {
  Span parameters[Unit::kParameters];

  FASTRBM_INLINE Unit at(int v, Floats scale = Floats{}) const {
    return unit_from<Unit>([&](int k) { return parameters[k][v]; }, scale);
  }

  // For a base: the unit `end` at `beta` on its path from here.
  FASTRBM_INLINE Unit towards(const Unit& end, int v, float beta, bool odd) const {
    Floats base[Unit::kParameters];
    FASTRBM_UNROLL
    for (int k = 0; k < Unit::kParameters; ++k) base[k] = parameters[k][v];
    return end.tempered(base, beta, odd);
  }
};

// Reads a layer's parameters, or its base's. Missing units are harmless ones.
template <class Unit>
class UnitReader {
 public:
  FASTRBM_INLINE UnitReader(const Parameters& from, const Patch& patch)
      : UnitReader(from, patch, std::make_integer_sequence<int, Unit::kParameters>()) {}

  // Valid until the next call. Rows are counted from the start of the patch.
  FASTRBM_INLINE UnitSpan<Unit> operator()(int64_t r) {
    UnitSpan<Unit> row;
    FASTRBM_UNROLL
    for (int k = 0; k < Unit::kParameters; ++k) row.parameters[k] = readers_[k](first_row_ + r);
    return row;
  }

 private:
  template <int... K>
  FASTRBM_INLINE UnitReader(const Parameters& from, const Patch& patch,
                            std::integer_sequence<int, K...>)
      : readers_{{from[K], patch.tile, width_of(*patch.layer, patch.tile),
                  Unit::kPositive >> K & 1 ? kOnes : kZeros}...},
        first_row_(patch.first_row) {}

  Reader readers_[Unit::kParameters];
  const int64_t first_row_;
};

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
