// The boundary between the engine, compiled once, and the kernels, compiled per instruction set.
//
// Most kernels work on one tile: 64 neighbouring units of a layer, which is one word of packed
// bits and one pass of Philox over 16 counters. Buffers are 64-byte aligned and padded to tiles.
#pragma once

#include <cstdint>

#include "common/philox.h"
#include "cpu/problem.h"

namespace fastrbm::cpu {

constexpr int kTile = 64;

// One tile of a layer over consecutive rows. Where a kernel works on sites, it is 64 of those.
struct Patch {
  const Layer* layer;
  int64_t tile;
  int64_t first_row;
  int64_t rows;
};

// What `survey` finds in a patch of the caller's input.
enum Finding : unsigned {
  kBadVariance = 1,     // or another parameter that must be positive and finite
  kBadState = 2,        // outside the layer's domain
  kFractional = 4,      // a state that is neither 0 nor 1
  kFractionalHeld = 8,  // the same, clamped
  kFree = 16,           // a unit that is not clamped
  kBadIndex = 32,       // no category of its site
};

// The weights from every unit of `source` into one tile of `target`.
struct Strip {
  const Layer* source;
  const Layer* target;
  int64_t tile;
  const float* weights;
  int64_t source_stride, target_stride;
  int32_t* origin = nullptr;  // [64]: from spins, `pack_integers` writes Inflow::origin here
};

// A layer's state over a block of rows, as its neighbours read it.
struct Source {
  int64_t units, rows;
  const uint64_t* bits;      // [tile][row]
  const uint64_t* previous;  // the bits that the neighbours' sums still hold, or null
  const float* values;       // [tile][row][64], already scaled
};

// Some of a block's rows, at least one.
struct Rows {
  const int32_t* index;
  int64_t count;
};

// The panel rows that bring one chain's sums up to date: `added`, then `removed`.
struct Changes {
  uint32_t added, removed;
  bool from_zero;
};

// A list may be written this far past its end.
constexpr int kListSlack = 16;

struct Lists {
  Changes* changes;   // [row]
  uint32_t* indices;  // [row][capacity]
  int64_t capacity;
};

// A tile's sums over the source units from `first` to `end`, added to `start`.
struct Product {
  Strip strip;
  const float* panel;  // from `first` on; null: the strip is packed on the way
  int64_t first, end;  // `first` is a multiple of 64
  const float* start;  // [row][64]; null for zero
  bool pads = true;    // false: whole vectors beyond the last unit may be left unwritten
};

// A product over the tiles from the strip's own to `end_tile`, as [tile][row][64], from weights
// that are consecutive one way or the other.
struct InPlace {
  Product product;
  int64_t end_tile;
  bool skips_zeros;      // which would hide a weight that is NaN
  bool screens = false;  // also see if the weights `are_in_range`, while they are in the cache
};

// For each column of a panel that `coarsen` has split, in units of its quantum: the exact sum is
// within `radius` of `centre` plus `step` times the coarse one.
struct CoarseGrid {
  alignas(64) float step[kTile], centre[kTile], radius[kTile];
  bool in_use = false;
};

// What it takes to make a coarse sum exact.
struct Coarse {
  const CoarseGrid* grid = nullptr;  // null: the sums are exact
  const uint32_t* panel;
  const uint64_t* bits;  // [tile][row], of the source
  int64_t units, rows;
};

// A panel of integers, of which the columns from `width` on are zeros.
struct Panel {
  const uint32_t* words;
  int width;
  bool is_coarse;
};

// What one neighbour sends to a patch: [row][64] floats, or integers in units of `quantum`.
struct Inflow {
  const void* sums = nullptr;
  const float* quantum = nullptr;   // [64]; null if the sums are floats
  Operand<float> row_scale;         // the neighbour's scale, where it is still to be applied
  const int32_t* origin = nullptr;  // [64]: for spins, the integer that stands for a field of 0
};

// Where a patch's new state goes. Each may be null.
struct Sinks {
  uint64_t* bits;    // [row]
  float* values;     // [row][64]
  bool output;       // write Layer::out
  int64_t rows = 0;  // from one tile to the next, for sites
};

// Where a replica stands. Only swaps make the three numbers differ.
struct Seat {
  int64_t row;      // of its random numbers, its parameters and its output, from Patch::first_row
  int64_t origin;   // likewise, of the caller's state that it began as
  int64_t replica;  // its row in the sums, sinks and log-weights
  float beta_before, beta_after;
};

// A layer with a base is drawn at `beta_before`, unless it is even and is weighed in the same pass:
// then at `beta_after`.
struct Draw {
  Patch patch;
  Inflow inflows[2];
  int n_inflows;
  Coarse coarse;  // of the only inflow, and only into a uniform layer of bits
  Sinks sinks;
  Key key;
  bool odd;
  bool weigh_only;      // draw nothing; for even layers
  double* log_weights;  // [row]: gets the change of log-mass between the betas; may be null
  float beta_before, beta_after;
  const Seat* seats;  // [row], with betas of their own; null: the rows are in order
};

// What becomes of a categorical layer's fields. The energies go to Draw::log_weights, and the free
// energy writes the means as Score does.
enum class SiteTask { kDraw, kRelax, kEnergy, kFreeEnergy };

// The floats of scratch that `update_sites` needs.
FASTRBM_INLINE int64_t site_scratch(int64_t categories) { return 3 * 16 * (categories + kTile); }

struct Score {
  Patch patch;
  const Inflow* below;  // null for the first layer
  bool summed_out;      // add the free energy, and write the means to Layer::out if there is one
  double* energies;     // [row]
};

// Whole rows of a layer, with consecutive units and parameters that they all share.
struct OwnEnergies {
  Kind kind;
  Matrix state;
  int64_t rows, units;
  const float* const* parameters;
  const float* scale;  // may be null
  float* sent;         // [row][unit]: gets the state times any scale
  double* energies;    // [row]
};

// Some such rows of a real layer, from the unit `first` to `end`. Each row counts by its factor.
struct Derivatives {
  Kind kind;
  Matrix state, field;  // the latter is the sum over the neighbours, if it is needed
  int64_t rows, units, first, end;
  const float* const* parameters;
  const float *scale, *factors;  // the first may be null
};

// The sums into one tile from such rows. Weights to neighbouring units of the tile are consecutive.
struct Coupling {
  Matrix lower;
  int64_t rows, depth;
  const float* weights;
  int64_t pitch;
  int width;
  float* sums;       // [row][64]; whole vectors beyond `width` are left unwritten
  Matrix upper;      // the tile's own scaled state, or absent
  double* energies;  // [row]: loses the product of `upper` and the sums
  int64_t ahead;     // if not 0, the rows this many floats on from `lower` are fetched meanwhile
};

// Up to 64 columns of the sum over the rows of factor * outer(left, right), for some left units.
struct OuterSum {
  Lists lists;  // for each left unit, the rows in which it is on
  int64_t first_unit, end_unit;
  Matrix right, factors;  // the latter is a column
  int64_t rows;
  int width;
  float* panel;  // [row][64]: gets `right` times the factors
  float* out;
  int64_t pitch;
  bool adds;  // to what `out` holds
};

// A product of few terms, written to a contiguous matrix.
struct ThinProduct {
  Matrix left;  // (rows, depth)
  int rows;
  int64_t depth;
  const float* right;  // [tile][depth][64]
  int64_t columns;
  float* out;
};

// Rows of doubles are padded to strips of this many columns.
constexpr int kStrip = 16;

struct DoubleProduct {
  const double* left;
  int64_t rows, depth, left_pitch;
  const double* right;  // [strip][depth][16]
  const double* bias;
  int64_t columns;
  double* out;  // [row][column]: gets bias + left @ right
};

// In flow_jobs.h.
struct GatedGradients;
struct GatedStep;
struct Inversion;
struct MaskedProduct;
struct Slopes;

// In slab_jobs.h.
struct SlabChains;
struct SlabDraw;
struct SlabModel;

struct Kernels {
  // `held_only`: the state is read only where it is clamped.
  unsigned (*survey)(const Patch&, bool held_only);
  // `beta` is where annealing starts, if the layer has a base.
  void (*load)(const Patch&, const Sinks&, float beta);

  // A panel is [source unit][64]. `pack_integers` fails if its grid would be too coarse.
  void (*pack_floats)(const Strip&, int64_t first_input, int64_t inputs, float* panel);
  bool (*pack_integers)(const Strip&, int64_t rows, uint32_t* panel, float* quantum);
  // Splits such a panel in place if that pays, or if it `always` can. The panel's source units are
  // padded to tiles, and `scratch` is half as large.
  void (*coarsen)(const Strip&, const float* quantum, bool always, uint32_t* panel,
                  uint32_t* scratch, CoarseGrid&);

  // The length that a row's list would have.
  int64_t (*count_changes)(const Source&, int64_t row);
  void (*list_changes)(const Source&, Rows, const Lists&);

  // Four ways to a tile's sums, [row][64]. The first two give identical integers, and
  // may leave out the columns from `width` on, which must start as zeros.
  void (*sum_by_lists)(const Source&, Rows, const Lists&, Panel, uint32_t* sums);
  void (*sum_by_tables)(const Source&, Rows, Panel, uint32_t* sums);
  void (*sum_by_products)(const Source&, const Product&, float* sums);
  bool (*sum_in_place)(const Source&, const InPlace&, float* sums);  // false if screened out
  void (*add_sums)(const float* from, int64_t rows, float* sums);    // both as [row][64]
  // Whether `count` runs of `length` weights are all finite and not negative.
  bool (*are_in_range)(const float* from, int64_t stride, int64_t count, int64_t length);

  // False if a free unit had no distribution to be drawn from (NaN, or an overflow).
  bool (*draw)(const Draw&);
  // As `draw` without a base and from float sums, but sets the free units to their means.
  bool (*relax)(const Draw&);
  // The same for the first `tiles` of a lone row of bits, with consecutive biases and no scale.
  bool (*relax_lone)(const Draw&, int64_t tiles);
  void (*score)(const Score&);
  // Those three for a categorical layer. The inflows and the sinks are those of its first tile.
  bool (*update_sites)(const Draw&, SiteTask, float* scratch);

  // Adds to [parameter][unit]. The state of a layer that was summed out is its means.
  void (*add_statistics)(const Derivatives&, bool summed_out, double* totals);
  // Writes the derivatives of minus the energy in the state, as [row][unit].
  void (*write_state_gradients)(const Derivatives&, float* out);

  void (*add_energies)(const OwnEnergies&);
  void (*couple)(const Coupling&);
  // The product of two rows through a matrix whose own rows are `pitch` apart.
  double (*couple_lone)(const float* lower, int64_t depth, const float* weights, int64_t pitch,
                        const float* upper, int64_t width);

  // Turns at most 64 x 64 zeros and ones into a word for each column. Returns the number of ones,
  // or -1 if there is any other value.
  int64_t (*read_bits)(Matrix, int rows, int columns, uint64_t* by_column);
  void (*add_outer)(const OuterSum&);
  void (*multiply_thin)(const ThinProduct&);

  void (*masked_product)(const MaskedProduct&);
  // The same without row keys, if both factors are consecutive along the terms.
  void (*masked_dots)(const MaskedProduct&);
  // The same for up to kInPlaceTiles tiles, with no bias or activation, if the right factor's rows
  // are consecutive.
  void (*masked_in_place)(const MaskedProduct&);
  void (*apply_slopes)(const Slopes&);
  void (*gated_affine)(const GatedStep&, int64_t first_row, int rows, float* y, float* log_det);
  void (*gated_gradients)(const GatedStep&, int64_t first_row, int rows, const GatedGradients&);
  // `scratch` holds a band for each column and for each unit of every layer.
  void (*invert_band)(const Inversion&, int64_t first_row, int rows, float* scratch);

  void (*load_visibles)(const SlabModel&, const SlabChains&, int64_t tile);
  // The two halves of a spike-and-slab sweep. Each fails as `draw` does.
  bool (*draw_slabs)(const SlabDraw&);
  bool (*draw_visibles)(const SlabDraw&);

  // For jumps between modes. Each count is of whole strips.
  void (*multiply_doubles)(const DoubleProduct&);
  void (*apply_sigmoid)(double* x, int64_t count);
  double (*sum_softplus)(const double* x, int64_t count);
  double (*log_sum_exp)(const double* x, int64_t count);

  void (*random_tile)(Key, int64_t row, int64_t tile, uint32_t* words);
  // Draws the bits from `first`, a multiple of 64, to `end`.
  void (*toss_coins)(Key, int64_t first, int64_t end, const float* probabilities, float* bits);
};

}  // namespace fastrbm::cpu
