// The inverse of an autoregressive step, as fastrbm/_backends/flows.py specifies it.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/problem.h"

namespace fastrbm::cuda {

constexpr int kMostMadeLayers = 16;

// As `flows.ACTIVATIONS` orders them.
enum class Activation { kNone, kRelu, kTanh, kSigmoid, kElu };

// The columns or a hidden layer, and the weights that lead up from it.
struct MadeLayer {
  int units;
  int values;               // Where it starts in a row's floats in shared memory
  int order, reach, ready;  // Where a hidden layer's tables start: see inverse.cu.
  const int64_t* degrees;   // null for the columns
  Operand<float> weight, bias;
};

struct Made {
  int rows, n_layers;
  int block_rows, row_values;
  Activation activation;
  Operand<float> y, held;
  float* x;  // contiguous (rows, columns)
  MadeLayer layers[kMostMadeLayers];
};

struct InversePlan {
  // `sizes` has the number of columns, and then that of each hidden layer's units.
  InversePlan(int device, int rows, const std::vector<int>& sizes);

  int device;
  Made made = {};  // without its tensors
  int shared_bytes = 0, most_shared_bytes = 0;
  bool fits = false;
};

// Throws std::runtime_error if CUDA reports an error.
void invert(const InversePlan& plan, const Made& made, void* stream);

}  // namespace fastrbm::cuda
