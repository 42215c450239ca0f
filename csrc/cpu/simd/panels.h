// Repacking weights into panels: for each source unit, its 64 weights into one tile.
//
// Binary sources get panels of 32-bit integers. Integer sums are exact and associative, so they
// can be updated by what flipped for ever without drift, and every method and every division of
// the work gives the same bits. Each target unit has its own grid, the finest on which no subset
// of its weights overflows.
#pragma once

#include "cpu/simd/units.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// The coarsest grid allowed, in log-odds or standard deviations. Rounding a weight to it errs by
// no more than one float32 addition does on a sum of 8.
constexpr float kCoarsestQuantum = 0x1p-20f;

// Packs the first `inputs` rows and `width` columns, and fills the others up to `padded` with
// zeros.
void pack_matrix(const Matrix matrix, int64_t inputs, int width, float* panel, int padded = kTile) {
  const float* from = matrix.data;
  const int64_t down = matrix.down, across = matrix.across;
  int64_t k = 0;
  if (across == 1 && width == kTile) {
    for (; k < inputs; ++k) {
      // Rows lie too far apart for the hardware to prefetch them.
      const float* ahead = from + smaller(k + 16, inputs - 1) * down;
      for (int line = 0; line < kTile; line += 16) __builtin_prefetch(ahead + line);
      __builtin_prefetch(ahead + kTile - 1);
      for (int j = 0; j < kTile; j += kLanes) {
        write(panel + k * kTile + j, read<Floats>(from + k * down + j));
      }
    }
  } else if (down == 1) {
    k = inputs / kLanes * kLanes;
    for (int j = 0; j < padded; j += kLanes) {
      for (int64_t first = 0; first < k; first += kLanes) {
        Floats square[kLanes];
        FASTRBM_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          // Each row is too short for the hardware to prefetch it in time.
          if (first % 16 == 0) prefetch(from, 4 * ((j + i + kLanes) * across + first));
          square[i] = j + i < width ? read<Floats>(from + (j + i) * across + first) : Floats{};
        }
        transpose(square);
        FASTRBM_UNROLL
        for (int i = 0; i < kLanes; ++i) write(panel + (first + i) * kTile + j, square[i]);
      }
    }
  }
  for (; k < inputs; ++k) {
    float* to = panel + k * kTile;
    FASTRBM_UNROLL
    for (int j = 0; j < kTile; j += kLanes) {
      if (j == padded) break;
      const bool in_line = across == 1 && j < width;
      write(to + j, in_line ? read_first(from + k * down + j, width - j) : Floats{});
    }
    for (int j = 0; across != 1 && j < width; ++j) to[j] = from[k * down + j * across];
  }
}

// Packs the weights of `inputs` source units, from `first_input` on.
void pack_floats(const Strip& strip, int64_t first_input, int64_t inputs, float* panel) {
  const Matrix weights = {strip.weights, strip.source_stride, strip.target_stride};
  pack_matrix(weights.from(first_input, strip.tile * kTile), inputs,
              width_of(*strip.target, strip.tile), panel);
}

// The most that a change of 1 in a unit's sum moves its logit, or its mean in standard deviations.
void largest_gains(const Strip& strip, int64_t rows, Row& gains) {
  const Layer& target = *strip.target;
  const Operand<float>& source_scale = strip.source->scale;
  const Patch patch = {&target, strip.tile, 0, rows};
  PatchView view(patch);
  const bool by_row = target.varies_by_row(traits_of(target.kind).positive) || source_scale.n_axes;
  for (int v = 0; v < kVectors; ++v) gains[v] = Floats{};
  // reach(r) gives a function of the vector: the gap between a bit's values, or a deviation.
  const auto raise = [&](const auto& reach) {
    for (int64_t r = 0; r < (by_row ? rows : 1); ++r) {
      const Span scale = view.scale(r);
      const float row_scale = source_scale.n_axes ? *source_scale.row(r) : 1.0f;
      const auto own = reach(r);
      for (int v = 0; v < kVectors; ++v)
        gains[v] = max(gains[v], abs(scale[v] * row_scale) * own(v));
    }
  };
  if (!target.is_real())
    return raise([&](int64_t) { return [&](int) { return 1 - target.low(); }; });
  with_unit(target.kind, [&](auto tag) {
    UnitReader<typename decltype(tag)::Type> units(target.parameters, patch);
    raise([&](int64_t r) { return [row = units(r)](int v) { return row.at(v).widest(); }; });
  });
}

// A source scale that all rows share is folded in; one that varies by row is left to `gather`.
// A spin that is up adds twice its weight, and the sums are measured from half of all of those.
bool pack_integers(const Strip& strip, int64_t rows, uint32_t* panel, float* quantum) {
  const int64_t inputs = strip.source->units;
  float* floats = reinterpret_cast<float*>(panel);
  pack_floats(strip, 0, inputs, floats);
  const Operand<float>& scale = strip.source->scale;
  const bool shared = scale.data && !scale.n_axes, spins = strip.source->kind == Kind::kSpin;
  if (shared || spins) {
    for (int64_t k = 0; k < inputs; ++k) {
      const float factor = (shared ? scale.data[k * scale.unit_stride] : 1.0f) * (spins ? 2 : 1);
      for (float* at = floats + k * kTile; at < floats + (k + 1) * kTile; at += kLanes) {
        write(at, read<Floats>(at) * factor);
      }
    }
  }

  Row sizes = {}, totals = {}, gains, per_quantum;
  for (int64_t k = 0; k < inputs; ++k) {
    const Span weights{floats + k * kTile};
    FASTRBM_UNROLL
    for (int v = 0; v < kVectors; ++v) sizes[v] += abs(weights[v]), totals[v] += weights[v];
  }
  largest_gains(strip, rows, gains);
  // Room for the rounding of the two sums above, and of each weight to the grid.
  const float slack = 1.001f + float(inputs) * 0x1p-22f;
  for (int v = 0; v < kVectors; ++v) {
    // The larger of the sum of the positive weights and that of the negative ones.
    const Floats bound = max((sizes[v] + abs(totals[v])) * (0.5f * slack), splat(0x1p-60f));
    const Floats step = Floats(Words(bound) & 0x7F800000u) * 0x1p-30f;
    if (bits_of(~(step * gains[v] <= kCoarsestQuantum))) return false;  // NaN and inf too
    write(quantum + v * kLanes, step);
    per_quantum[v] = 1.0f / step;
  }
  for (int64_t k = 0; k < inputs; ++k) {
    const Span weights{floats + k * kTile};
    FASTRBM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      write(panel + k * kTile + v * kLanes, nearest(weights[v] * per_quantum[v]));
    }
  }
  for (int v = 0; spins && v < kVectors; ++v) {
    Words all = {};
    for (int64_t k = 0; k < inputs; ++k) all += read<Words>(panel + k * kTile + v * kLanes);
    write(strip.origin + v * kLanes, Ints(all) >> 1);
  }
  return true;
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
