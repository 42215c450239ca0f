// A flow's gated affine step and its exact inverse, as fastrbm/_backends/flows.py specifies them.
// Results are contiguous.
#pragma once

#include <vector>

#include "cpu/flow_jobs.h"
#include "cpu/runtime.h"

namespace fastrbm::cpu {

void gated_affine(const GatedStep& step, float* y, float* log_det, const Runtime& runtime);

void gated_affine_gradients(const GatedStep& step, const GatedGradients& gradients,
                            const Runtime& runtime);

struct MadeLayer {
  int64_t units;
  Matrix weight, bias;     // (units, units below), and one row
  const int64_t* degrees;  // unread in the last layer, which has two units for each column
};

// Where `held` is present and not 0, x is y.
void made_inverse(Matrix y, Matrix held, int64_t rows, int64_t columns,
                  const std::vector<MadeLayer>& layers, Activation activation, float* x,
                  const Runtime& runtime);

}  // namespace fastrbm::cpu
