// The first derivatives of an energy, as fastrbm/_backends/gradients.py specifies them.
#pragma once

#include <vector>

#include "cpu/runtime.h"

namespace fastrbm::cpu {

// A parameter that all rows share, and its gradient if that is wanted.
struct Differentiated {
  Matrix value;  // one row; may be absent
  float* gradient = nullptr;
  bool is_single = false;  // one number serves every unit
};

// A layer, and the weights into it from the layer below.
struct GradientLayer {
  Kind kind;
  int64_t units;
  Matrix state, weight;  // the units of a row of the state are consecutive
  // Sites may have these as well as their state, which then marks the same categories.
  const int64_t* indices = nullptr;
  int64_t index_pitch, categories = 0;
  bool summed_out;  // the state is its means
  Differentiated parameters[kMostParameters], scale;
  float *of_state = nullptr, *of_weight = nullptr;  // contiguous; null if not wanted
};

// Writes the gradients of the sum of the rows' energies, each times its entry of the column `grad`.
void energy_gradients(const std::vector<GradientLayer>& layers, int64_t rows, Matrix grad,
                      const Runtime& runtime);

}  // namespace fastrbm::cpu
