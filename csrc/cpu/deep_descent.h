// A step of gradient descent on the contrast of a stack of binary layers. It serves few rows or
// small layers, where calling torch's products would take about as long as forming them.
#pragma once

#include <vector>

#include "cpu/runtime.h"

namespace fastrbm::cpu {

struct DeepLayer {
  int64_t units;
  float *bias, *weight;  // contiguous; the weight leads to the next layer, and is null at the top
  Matrix phases[2];      // absent in an odd layer, which is summed out
};

struct DeepContrast {
  std::vector<DeepLayer> layers;
  int64_t rows[2];
  Matrix shares;  // a row, which runs through one phase and then the other
};

// Moves the parameters, which may be tied, by `rate` down the sum of the rows' free energies times
// their shares. It declines a larger job by returning false, and has then written nothing.
bool descend_deep(const DeepContrast& job, float rate, const Runtime& runtime);

}  // namespace fastrbm::cpu
