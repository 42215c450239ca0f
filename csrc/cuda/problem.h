// What the host hands to the CUDA kernels. Plain data, so that the binding needs no CUDA header.
#pragma once

#include <cstdint>

#include "common/attributes.h"

namespace fastrbm::cuda {

constexpr int kMostLayers = 8;  // The problem travels in a launch's 4 KB of parameters.
constexpr int kMostWarps = 8;
constexpr int kWarp = 32;

// A warp works on a tile of 16 chains by 16 units: two mma.m16n8k16 side by side. Lane 4g + q holds
// chains g and g + 8 and four units, which are those of one Philox counter, 16 apart. The weights
// are packed in the same order, so a tile of results is already the left operand of the next
// product, and passes through shared memory as one 16-byte word for each lane.
constexpr int kChains = 16;

FASTRBM_INLINE int unit_of(int tile, int q, int word) {
  return tile / 4 * 64 + tile % 4 * 4 + q + 16 * word;
}

FASTRBM_INLINE int tiles_of(int units) {
  const int rest = (units % 64 + 3) / 4;
  return units / 64 * 4 + (rest < 4 ? rest : 4);
}

// One lane's eight bfloat16 values of a 16 x 16 matrix.
struct alignas(16) Fragment {
  uint32_t pairs[4];
};

// As fastrbm/_backends/values.py numbers them.
enum class Fault {
  kBetas,
  kVariance,
  kBaseVariance,
  kState,
  kResult,
  kLadder,
  kLogRatio,
  kBeta,
  kPrecision,
  kModulation,
  kVisible
};

// A tensor broadcast to (rows, units), as fastrbm/_backends/operands.py describes it.
template <class T>
struct Operand {
  const T* data;  // null: absent
  int64_t unit_stride, row_stride, outer_stride;
  uint32_t period;  // 0: none

  FASTRBM_INLINE const T* row(uint32_t index) const {
    if (period == 0) return data + index * row_stride;  // An absent operand has no strides.
    return data + index / period * outer_stride + index % period * row_stride;
  }
};

// The weights from one neighbour into a layer, as [tile][neighbour's tile][term][lane].
struct Link {
  int64_t offset;    // in fragments, into the packed weights
  int cached_depth;  // how many of the neighbour's tiles have their weights in shared memory
  int cache_offset;  // in fragments
};

struct Layer {
  int units, tiles;
  int first_tile;      // the number of tiles in the layers below
  int message_terms;   // 1 if it sends only 0, 1 and -1
  int message_offset;  // in fragments, into shared memory, as [tile][term][lane]
  Link links[2];       // from below and from above
  Operand<float> state, location, variance, scale, base_location, base_variance;
  Operand<uint8_t> held;
  const int64_t* held_ends;  // null, or how many columns all rows hold at the front and at the back
  float* out;                // contiguous (rows, units)
  float gap;                 // between a unit's two values: 1 for bits, 2 for spins

  FASTRBM_INLINE bool gaussian() const { return variance.data != nullptr; }
};

struct Problem {
  int rows, n_layers, tiles;
  int rungs, chains;  // Their product is `rows`. Only tempering has more than one rung.
  int weight_terms,
      terms;            // A product of terms counts if their orders add up to less than `terms`.
  int team;             // The blocks that share 16 chains. Each takes every team-th tile.
  int span, span_rows;  // The teams that share whole ladders, and the rows that they take.
  int cluster;          // The blocks that wait for each other.
  Fragment* weights;
  int* faults;
  double* sums;  // (team * warps, rows): each warp's share of the log-weights or energies
  Layer layers[kMostLayers];
};

struct Schedule {
  int64_t first_step;
  int steps;
  const int64_t* key;  // null: mean field
  const float* betas;  // null: no annealing
  float* kept;  // In mean field, what each unit of each tile gets from its neighbours' held ends.
};

// The rounds of a call, and the turns of one launch, as temper.cu describes them.
struct Ladder {
  int64_t rounds, first_turn;
  int turns;
  const int64_t *key, *parity, *headings;
  const float* betas;
  int64_t *accepted, *new_headings, *round_trips;
  // From turn to turn: each replica's slot and heading, and a value for each unit of each tile.
  uint32_t* slots;
  int64_t* carried;
  float* kept;
};

// `log_ratio` and `swapped` have an entry for each row below the last rung.
struct Swaps {
  int pairs, chains;
  const double* log_ratio;
  const int64_t *parity, *key;
  bool* swapped;
  int* faults;
};

// A contiguous tensor and its copy, with `words` words of 1 or 4 bytes in each row.
struct Rows {
  const void* from;
  void* to;
  int64_t words;
  int word_bytes;
};

// out (rows, columns) is the sum of the weight's rows that the (rows, sites) indices pick.
struct Gathering {
  int64_t rows, columns;
  float* out;
  int sites, categories;
  const int64_t* indices;
  Operand<float> weight;
};

struct Weights {
  struct Matrix {
    const float* data;
    int64_t lower_stride, upper_stride;
  } matrices[kMostLayers - 1];
};

}  // namespace fastrbm::cuda
