// The derivatives of real units' own energies, in their parameters and in their state.
#pragma once

#include "cpu/simd/units.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Beyond the last unit, a precision of zero makes NaN in lanes that are never written out.
template <class Unit>
FASTRBM_INLINE Unit unit_at(const Derivatives& job, int64_t at) {
  const auto fetch = [&](const float* from) { return read_first(from + at, job.end - at); };
  return unit_from<Unit>([&](int k) { return fetch(job.parameters[k]); },
                         job.scale ? fetch(job.scale) : splat(1.0f));
}

template <class Unit, bool SummedOut>
void add_statistics_of(const Derivatives job, double* totals) {
  for (int64_t at = job.first; at < job.end; at += kLanes) {
    const Unit unit = unit_at<Unit>(job, at);
    const int count = int(smaller(kLanes, job.end - at));
    Floats sums[Unit::kParameters] = {};
    for (int64_t r = 0; r < job.rows; ++r) {
      const auto fetch = [&](Matrix from) { return read_first(from.from(r, at).data, count); };
      Floats terms[Unit::kParameters];
      if constexpr (SummedOut) {
        const Floats input = Unit::kNeedsInput ? unit.scale * fetch(job.field) : Floats{};
        unit.mean_statistics(fetch(job.state), input, terms);
      } else {
        unit.statistics(fetch(job.state), terms);
      }
      FASTRBM_UNROLL
      for (int k = 0; k < Unit::kParameters; ++k)
        sums[k] = fma(splat(job.factors[r]), terms[k], sums[k]);
    }
    for (int k = 0; k < Unit::kParameters; ++k) {
      for (int i = 0; i < count; ++i) totals[k * job.units + at + i] += sums[k][i];
    }
  }
}

void add_statistics(const Derivatives& job, bool summed_out, double* totals) {
  with_unit(job.kind, [&](auto tag) {
    using Unit = typename decltype(tag)::Type;
    (summed_out ? add_statistics_of<Unit, true> : add_statistics_of<Unit, false>)(job, totals);
  });
}

void write_state_gradients(const Derivatives& given, float* out) {
  with_unit(given.kind, [job = given, out](auto tag) {
    for (int64_t r = 0; r < job.rows; ++r) {
      for (int64_t at = job.first; at < job.end; at += kLanes) {
        const auto unit = unit_at<typename decltype(tag)::Type>(job, at);
        const int count = int(smaller(kLanes, job.end - at));
        const auto fetch = [&](Matrix from) { return read_first(from.from(r, at).data, count); };
        const Floats x =
            job.factors[r] * (unit.scale * fetch(job.field) - unit.slope(fetch(job.state)));
        float* to = out + r * job.units + at;
        count == kLanes ? write(to, x) : write_first(to, x, count);
      }
    }
  });
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
