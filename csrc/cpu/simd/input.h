// Checking and packing the caller's state.
#pragma once

#include "cpu/simd/indices.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

FASTRBM_INLINE bool all_positive(Span variance) {
  return !~bits_where(
      [&](int v) { return (variance[v] >= 0x1p-126f) & (variance[v] < kInfinity); });
}

unsigned survey_indices(const Patch& patch, bool held_only) {
  const Layer& layer = *patch.layer;
  const int count = sites_in(patch);
  unsigned findings = 0;
  for (int64_t row = patch.first_row; row < patch.first_row + patch.rows; ++row) {
    const uint64_t held = layer.clamp.data ? held_bits(layer.clamp, patch.tile, count, row) : 0;
    if (held != first_bits(count)) findings |= kFree;
    if (held_only && !held) continue;
    const GivenIndices given(patch, row);
    for (int s = 0; s < count; ++s) {
      const bool used = !held_only || held >> s & 1;
      findings |= used && uint64_t(given[s]) >= uint64_t(layer.categories) ? kBadIndex : 0u;
    }
  }
  return findings;
}

unsigned survey(const Patch& patch, bool held_only) {
  if (patch.layer->has_indices()) return survey_indices(patch, held_only);
  PatchView view(patch);
  const Layer& layer = view.layer;
  const bool gaussian = layer.kind == Kind::kGaussian;
  const bool variances_by_row = layer.variance.n_axes || layer.base_variance.n_axes;
  const float low = layer.low();
  unsigned findings = 0;
  for (int64_t r = 0; r < patch.rows; ++r) {
    if (gaussian && (r == 0 || variances_by_row) &&
        !(all_positive(view.variance(r)) && all_positive(view.base_variance(r)))) {
      findings |= kBadVariance;
    }
    const uint64_t held = view.held(r), used = held_only ? held : view.valid;
    if (held != view.valid) findings |= kFree;
    if (!used) continue;
    view.prefetch_state(r + kRowsAhead);
    const Span x = view.leading_state(r);
    const uint64_t fractional =
        used & bits_where([&](int v) { return (x[v] != low) & (x[v] != 1.0f); }, view.vectors);
    if (!fractional) continue;
    findings |= fractional & held ? kFractional | kFractionalHeld : kFractional;
    const uint64_t in_domain = bits_where(
        [&](int v) { return gaussian ? abs(x[v]) < kInfinity : (x[v] >= low) & (x[v] <= 1.0f); },
        view.vectors);
    if (used & ~in_domain) findings |= kBadState;
  }
  return findings;
}

void load(const Patch& patch, const Sinks& sinks, float beta) {
  if (patch.layer->has_indices()) {
    for (int64_t r = 0; r < patch.rows; ++r)
      send_indices(patch, sinks, r, GivenIndices(patch, patch.first_row + r));
    return;
  }
  PatchView view(patch);
  for (int64_t r = 0; r < patch.rows; ++r) {
    view.prefetch_state(r + kRowsAhead);
    const Span x = view.leading_state(r);
    if (sinks.bits) sinks.bits[r] = bits_where([&](int v) { return x[v] > 0.0f; }, view.vectors);
    if (!sinks.values) continue;
    if (!view.layer.scale.data && !view.layer.base_variance.data) {
      FASTRBM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v < view.vectors) write(sinks.values + r * kTile + v * kLanes, x[v]);
      }
      continue;
    }
    const Span variance = view.variance(r), scale = view.scale(r), base = view.base_variance(r);
    for (int v = 0; v < view.vectors; ++v) {
      GaussianUnit<Floats> unit = {Floats{}, variance[v], scale[v]};
      if (view.layer.base_variance.data) unit = tempered(unit, Floats{}, base[v], beta, false);
      write(sinks.values + r * kTile + v * kLanes, x[v] * unit.scale);
    }
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
