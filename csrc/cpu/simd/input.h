// Checking and packing the caller's state.
#pragma once

#include "cpu/simd/indices.h"
#include "cpu/simd/units.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

bool is_positive(const Operand<float>& parameter, const Patch& patch) {
  if (!parameter.data) return true;
  Reader reader(parameter, patch.tile, width_of(*patch.layer, patch.tile), kOnes);
  for (int64_t r = 0; r < (parameter.n_axes ? patch.rows : 1); ++r) {
    const Span x = reader(patch.first_row + r);
    if (~bits_where([&](int v) { return (x[v] >= 0x1p-126f) & (x[v] < kInfinity); })) return false;
  }
  return true;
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
  const bool real = layer.is_real();
  const float low = layer.low();
  unsigned findings = 0;
  for (uint32_t k = 0, positive = traits_of(layer.kind).positive; positive >> k; ++k) {
    if (positive >> k & 1 &&
        !(is_positive(layer.parameters[k], patch) && is_positive(layer.base[k], patch)))
      findings |= kBadVariance;
  }
  for (int64_t r = 0; r < patch.rows; ++r) {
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
        [&](int v) { return real ? abs(x[v]) < kInfinity : (x[v] >= low) & (x[v] <= 1.0f); },
        view.vectors);
    if (used & ~in_domain) findings |= kBadState;
  }
  return findings;
}

// On a path, an even layer's scale may depend on beta.
template <class Unit>
void load_tempered(const Patch& patch, float* values, float beta) {
  PatchView view(patch);
  UnitReader<Unit> owns(view.layer.parameters, patch), bases(view.layer.base, patch);
  for (int64_t r = 0; r < patch.rows; ++r) {
    view.prefetch_state(r + kRowsAhead);
    const Span x = view.leading_state(r), scale = view.scale(r);
    const UnitSpan<Unit> own = owns(r), base = bases(r);
    for (int v = 0; v < view.vectors; ++v) {
      const Unit unit = base.towards(own.at(v, scale[v]), v, beta, false);
      write(values + r * kTile + v * kLanes, x[v] * unit.scale);
    }
  }
}

void load(const Patch& patch, const Sinks& sinks, float beta) {
  if (patch.layer->has_indices()) {
    for (int64_t r = 0; r < patch.rows; ++r)
      send_indices(patch, sinks, r, GivenIndices(patch, patch.first_row + r));
    return;
  }
  if (patch.layer->is_real() && patch.layer->has_base()) {
    return with_unit(patch.layer->kind, [&](auto tag) {
      load_tempered<typename decltype(tag)::Type>(patch, sinks.values, beta);
    });
  }
  PatchView view(patch);
  for (int64_t r = 0; r < patch.rows; ++r) {
    view.prefetch_state(r + kRowsAhead);
    const Span x = view.leading_state(r);
    if (sinks.bits) sinks.bits[r] = bits_where([&](int v) { return x[v] > 0.0f; }, view.vectors);
    if (!sinks.values) continue;
    if (!view.layer.scale.data) {
      FASTRBM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v < view.vectors) write(sinks.values + r * kTile + v * kLanes, x[v]);
      }
      continue;
    }
    const Span scale = view.scale(r);
    for (int v = 0; v < view.vectors; ++v)
      write(sinks.values + r * kTile + v * kLanes, x[v] * scale[v]);
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
