// What a caller hands to the CPU engine: pointers and strides, all counted in elements.
#pragma once

#include <cstdint>

#include "common/attributes.h"
#include "common/units.h"

namespace fastrbm::cpu {

struct Axis {
  int64_t size, stride;
};

// A tensor broadcast to (rows, units). A row number is unravelled over `axes`, innermost first.
template <class T>
struct Operand {
  const T* data = nullptr;  // null: absent
  int64_t unit_stride = 0;
  const Axis* axes = nullptr;
  int n_axes = 0;  // 0: all rows share the values

  FASTRBM_INLINE const T* row(int64_t index) const {
    if (n_axes == 1) return data + index * axes[0].stride;
    const T* start = data;
    for (int i = 0; i < n_axes; ++i) {
      start += index % axes[i].size * axes[i].stride;
      index /= axes[i].size;
    }
    return start;
  }
};

struct Matrix {
  const float* data = nullptr;  // null: absent, or empty
  int64_t down = 0, across = 0;

  FASTRBM_INLINE Matrix from(int64_t row, int64_t column) const {
    return {data ? data + row * down + column * across : nullptr, down, across};
  }
  FASTRBM_INLINE Matrix transposed() const { return {data, across, down}; }
  FASTRBM_INLINE float operator()(int64_t row, int64_t column) const {
    return data[row * down + column * across];
  }
};

// In the order of the kind's tensors. Discrete units have one, their bias.
using Parameters = Operand<float>[kMostParameters];

struct Layer {
  Kind kind = Kind::kBernoulli;
  int64_t units = 0;
  Operand<float> state;
  Operand<uint8_t> clamp;
  Parameters parameters;
  Parameters base;  // for annealing
  Operand<float> scale;
  float* out = nullptr;  // contiguous (rows, units)

  // A categorical layer has a unit for each category of each site, site by site. Its state and its
  // clamp have a column for each site, except in mean field, which uses `state` and `out`.
  int64_t categories = 1;
  Operand<int64_t> indices;
  int64_t* out_indices = nullptr;

  FASTRBM_INLINE bool has_indices() const { return kind == Kind::kCategorical && !state.data; }
  FASTRBM_INLINE int64_t sites() const { return units / categories; }
  FASTRBM_INLINE bool is_real() const { return traits_of(kind).storage == Storage::kReal; }
  FASTRBM_INLINE bool has_base() const { return base[0].data; }
  // Whether the scale differs between rows, or any of these parameters or of their bases.
  FASTRBM_INLINE bool varies_by_row(uint32_t which = ~0u) const {
    bool varies = scale.n_axes;
    for (int k = 0; k < kMostParameters; ++k)
      varies |= which >> k & 1 && (parameters[k].n_axes || base[k].n_axes);
    return varies;
  }
  // Whether all rows share the parameters, and no unit is clamped.
  FASTRBM_INLINE bool is_uniform() const { return !clamp.data && !varies_by_row(); }
  // The value of a Bernoulli unit or a spin that is off.
  FASTRBM_INLINE float low() const { return kind == Kind::kSpin ? -1.0f : 0.0f; }
};

// The coupling of a layer to the one above it.
struct Weight {
  const float* data;
  int64_t lower_stride, upper_stride;
};

struct Problem {
  int64_t rows;
  int n_layers;
  const Layer* layers;
  const Weight* weights;  // n_layers - 1 of them
};

}  // namespace fastrbm::cpu
