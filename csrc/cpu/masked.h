// A linear layer under an autoregressive mask, as fastrbm/_backends/flows.py specifies it.
#pragma once

#include "cpu/flow_jobs.h"
#include "cpu/runtime.h"

namespace fastrbm::cpu {

struct MaskedLayer {
  int64_t rows, inputs, outputs;
  Matrix x, weight;  // (rows, inputs) and (outputs, inputs)
  const int64_t* in_degrees;
  const int64_t* out_degrees;
  bool strict;
  Activation activation;
};

// Contiguous. Those that are null are not computed.
struct MaskedGradients {
  float* x;
  float* weight;
  float* bias;
};

// `bias` is one row, or absent. `out` is contiguous.
void masked_linear(const MaskedLayer& layer, Matrix bias, float* out, const Runtime& runtime);

void masked_linear_gradients(const MaskedLayer& layer, Matrix output, Matrix grad,
                             const MaskedGradients& gradients, const Runtime& runtime);

struct ProductShape {
  int64_t rows, depth, columns;
};

// The same product with no mask. `out` is contiguous.
void multiply(Matrix left, Matrix right, ProductShape shape, float* out, const Runtime& runtime);

}  // namespace fastrbm::cpu
