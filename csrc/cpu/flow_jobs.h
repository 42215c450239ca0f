// What the engine hands to the kernels of a flow.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"

namespace fastrbm::cpu {

// In the order of ACTIVATIONS in fastrbm/_backends/flows.py.
enum class Activation { kNone, kRelu, kTanh, kSigmoid, kElu };

// The most rows in a masked product: enough to pay for packing `right`, with the sums in 63 KiB.
constexpr int kMaskedRows = 252;

// The most tiles in one that is not packed.
constexpr int kInPlaceTiles = 16;

// activation(left right + bias), for at most one tile of columns unless the kernel says otherwise.
//
// The mask is given by keys: a column sees a term, or a row, whose key is no more than its own.
struct MaskedProduct {
  Matrix left, right;  // (rows, depth) and (depth, width)
  int rows, width;
  int64_t depth;
  const int32_t* column_keys;  // [width], padded to tiles
  const int32_t* term_keys;    // [depth], to mask `right`; or null
  const int32_t* row_keys;     // [rows], to mask the result; or null
  Matrix bias;                 // one row; may be absent
  Activation activation;
  float* out;
  int64_t out_stride;
};

// The gradient below the activation, and its sum over the rows, for at most one tile of columns.
struct Slopes {
  Matrix grad, output;
  Activation activation;
  int64_t rows;
  int width;
  float* out;  // with rows padded to whole tiles; may be null
  int64_t out_stride;
  float* sums;  // [width]; may be null
};

// The most rows in one task of a gated step.
constexpr int kGatedRows = 16;

struct GatedStep {
  int64_t rows, columns;
  Matrix x, shift, logit;
  bool inverse;
};

struct GatedGradients {
  Matrix grad_y, grad_log_det;  // the second is one row
  float *x, *shift, *logit;
};

// The rows that go through the inverse together.
constexpr int kBand = 16;

// A MADE's layer, whose units are in the order of their degrees, as are those below it.
struct SortedLayer {
  int64_t units;
  Matrix weight, bias;
  Activation activation;
  const int64_t* seen;   // [unit]: how many of the units below it sees
  const int64_t* ready;  // [column + 1]: units from ready[d] to ready[d + 1] come just before x[d]
};

struct Inversion {
  Matrix y, held;
  float* x;
  int64_t columns;
  const SortedLayer* layers;
  int n_layers;
};

}  // namespace fastrbm::cpu
