// What the host hands to the CUDA kernels. Plain data, so that the binding needs no CUDA header.
#pragma once

#include <cstdint>

#include "common/philox.h"
#include "common/units.h"

namespace fastrbm::cuda {

// The problem travels in a launch's 4 KB of parameters. The layers and their bases share the room
// for their own parameters.
constexpr int kMostLayers = 8, kParameterRoom = 32;
constexpr int kWarp = 32;

constexpr int kMostTeam = 16;

// The layers that a kernel is compiled for. Its hungriest kind of unit sets its registers, so each
// scope has kernels of its own.
enum class Scope {
  kPlain,  // those that send bits
  kLight,  // also sites, and the real kinds that `is_light` takes
  kAny,
};

// A kind that has its moments from its mean alone has short formulas throughout.
FASTRBM_INLINE constexpr bool is_light(Kind kind) { return !traits_of(kind).needs_input; }

// A block has this many groups of 16 chains at most, and as many warps as its registers allow.
constexpr int kMostGroups = 8;
constexpr int most_warps(Scope scope) {
  return scope == Scope::kPlain ? 16 : scope == Scope::kLight ? 12 : 8;
}

// A warp works on a tile of 16 chains by 16 units: two mma.m16n8 side by side. Lane 4g + q holds
// chains g and g + 8 and four units, which are those of one Philox counter, 16 apart. The weights
// are packed in the same order, so a tile of results is already the left operand of the next
// product.
constexpr int kChains = 16;

FASTRBM_INLINE int unit_of(int tile, int q, int word) {
  return tile / 4 * 64 + tile % 4 * 4 + q + 16 * word;
}

FASTRBM_INLINE int tiles_of(int units) {
  const int rest = (units % 64 + 3) / 4;
  return units / 64 * 4 + (rest < 4 ? rest : 4);
}

// One lane's eight bfloat16 values of a 16 x 16 matrix, or sixteen int8 values of a 16 x 32 one.
struct alignas(16) Fragment {
  uint32_t pairs[4];
};

// A tile of bits is two fragments, whose word g has in byte q the values of lane 4g + q: that of
// (chain, word) in bit 2 word + chain. A chunk of 64 bits meets two steps of three int8 planes.
constexpr int kBitFragments = 2, kPlanes = 3, kBitChunk = 2 * kPlanes;

// A value for each of a lane's four units.
struct alignas(16) Words {
  float of[4];
};

// A block keeps a table for each of its tiles, whose lines have `Words` for each q. The first two
// are the steps of the grids from below and from above. In a plain problem, the biases and those of
// the base follow: a pair of lines for all the team's rows, or for each.
constexpr int kStepLines = 2;

// In tempering, where a replica stands, and its own and its partner's inverse temperatures.
struct Seat {
  uint32_t slot;
  float before, after;
};

// What precedes a group's messages in shared memory.
struct alignas(16) Header {
  uint64_t mailboxes[2];  // for the even layers' messages, and for the odd ones'
  int spoiled[kChains];   // whether a chain has drawn NaN, which a bit cannot carry
  int fractional;         // whether a layer of bits starts from other values
  uint32_t parity;        // of the first round of tempering
  Seat seats[kChains];
  int rows[kChains];  // of the seated replicas, or -1
  Key key;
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

// The weights from one neighbour into a layer, as [tile][chunk][fragment][lane]. A chunk is a tile
// of a real neighbour, with a fragment for each term, or 64 of its bits. The weights from bits are
// followed by their grids' steps, as [tile][q][word].
struct Link {
  int offset;            // in fragments, into the packed weights; -1 if there is no such link
  int depth;             // the chunks
  int16_t width;         // a lane's fragments in each
  int16_t cached_depth;  // how many of the chunks are in shared memory
  int cache_offset;      // in fragments
};

// A weight as the caller gave it.
struct Matrix {
  const float* data;
  int64_t lower_stride, upper_stride;
};

struct Layer {
  int units, tiles;
  int first_tile;  // the number of tiles in the layers below
  // In fragments, from its group's header, and from the start of shared memory.
  int16_t message_offset, tables_offset;
  Link links[2];  // from below and from above
  Operand<float> state, scale;
  Operand<uint8_t> held;
  const int64_t* held_ends;  // null, or how many columns all rows hold at the front and at the back
  float* out;                // contiguous (rows, units)
  float gap;                 // between a unit's two values: 1 for bits, 2 for spins
  bool sends_bits;           // Otherwise its message is [tile][term][lane].
  bool takes_normals;
  Kind kind;
  // Into `Problem::parameters`. A layer without a base is its own.
  int16_t first_parameter, first_of_base;
};

struct Problem {
  int rows, n_layers, tiles;
  int rungs, chains;  // Their product is `rows`. Only tempering has more than one rung.
  int terms;          // A product of terms counts if their orders add up to less than this.
  Scope scope;
  int team;  // The blocks that share some chains: a cluster. Each takes every team-th tile.
  int groups, team_rows;  // A team's groups of 16 chains, and the rows that it takes.
  int group_fragments;    // of shared memory, for a header, the messages and the gains
  int table_lines;        // for each tile
  int gains_offset;       // in fragments, from a group's header
  // By parity: the bytes of those layers' messages, and the blocks of a team that read them.
  int mail_bytes[2], readers[2];
  Fragment* weights;
  int* faults;
  double* sums;  // (team * warps, rows): each warp's share of the log-weights or energies
  Layer layers[kMostLayers];
  Matrix matrices[kMostLayers - 1];
  Operand<float> parameters[kParameterRoom];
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

}  // namespace fastrbm::cuda
