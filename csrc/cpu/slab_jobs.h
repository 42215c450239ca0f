// What the engine hands to the kernels of the spike-and-slab RBM.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"

namespace fastrbm::cpu {

// As fastrbm/_backends/slabs.py specifies it. Each layer has its `units` and its `out`.
struct SlabModel {
  int64_t rows;
  Layer visible;              // with a state and a clamp
  Layer spike;                // with its bias
  Layer slab;                 // with its mean, which all rows share
  Operand<float> precision;   // shared by all rows
  Matrix weight, modulation;  // (visible, hidden); the modulation may be absent
  Operand<float> beta;        // one for each row; absent for 1
};

// A block of chains between two half-sweeps.
struct SlabChains {
  int64_t first_row, rows;
  float* visibles;      // [tile][row][64]
  float* squares;       // likewise; null without a modulation
  uint64_t* spikes;     // [tile][row]
  float* slabs;         // [tile][row][64]
  float* sums[2];       // [row][64]: of the weight and the modulation
  double* log_weights;  // [row]; null unless annealing
  // For sums in place: the slabs times their spikes, and the spikes, as [tile][row][64]. Or null.
  float *gated = nullptr, *fired = nullptr;
};

// One tile's share of a half-sweep.
struct SlabDraw {
  const SlabModel* model;
  SlabChains chains;
  int64_t tile;
  const float* panels[2];  // of the weight and the modulation; null: packed on the way
  Key key;                 // at this step, for layer 0
  const float* betas;      // before and after an annealing step; or null
  bool summed;             // the chains' sums are this tile's already
  bool output;             // write Layer::out
};

// The weight (0) or the modulation (1) into a tile of the hidden or the visible units.
FASTRBM_INLINE Strip slab_strip(const SlabModel& model, int which, bool up, int64_t tile) {
  const Matrix matrix = which == 0 ? model.weight : model.modulation;
  return up ? Strip{&model.visible, &model.spike, tile, matrix.data, matrix.down, matrix.across}
            : Strip{&model.spike, &model.visible, tile, matrix.data, matrix.across, matrix.down};
}

}  // namespace fastrbm::cpu
