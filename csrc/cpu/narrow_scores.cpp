#include "cpu/narrow_scores.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/operands.h"

namespace fastrbm::cpu {
namespace {

// A side of up to this many units is short, and so are both of a matrix of this many weights.
constexpr int64_t kShortSide = kTile, kFewWeights = 1 << 14;

// A block's rows stay in L2 from their own energies to their products. They go in bands of six.
constexpr int64_t kBand = 6, kMostRows = 96, kBlockValues = 1 << 16;

// Starting and finishing a layer's row, in multiply-adds.
constexpr double kRowCost = 256;

// For more than a few rows, weights that lie this far apart are first brought together.
constexpr int64_t kFarApart = 2 * kTile;

// So few rows are scored here under wide matrices too, if the caches hold those.
constexpr int64_t kFewRows = 36, kCachedWeights = 1 << 19;

// From so many upper units on, a lone row's weights are read from end to end. Threads divide the
// lower units.
constexpr int64_t kLongRow = 4 * kTile, kLoneDepth = 16;

bool is_wide(int64_t lower, int64_t upper) {
  return std::min(lower, upper) > kShortSide && lower * upper > kFewWeights;
}

bool must_be_positive(const Layer& layer, int k) { return traits_of(layer.kind).positive >> k & 1; }

bool suits(const Problem& problem, int given) {
  for (int l = 0; l < problem.n_layers; ++l) {
    const Layer& layer = problem.layers[l];
    if (layer.kind == Kind::kCategorical) return false;
    for (int k = 0; k < kMostParameters; ++k) {
      if (must_be_positive(layer, k) && layer.parameters[k].n_axes) return false;
    }
    if (l < given && (!layer.is_uniform() || layer.state.n_axes > 1 ||
                      (layer.state.unit_stride != 1 && layer.units > 1)))
      return false;
    const int64_t lower = problem.layers[std::max(l - 1, 0)].units;
    if (l > 0 && is_wide(lower, layer.units) &&
        (problem.rows > kFewRows || lower * layer.units > kCachedWeights ||
         problem.weights[l - 1].upper_stride != 1))
      return false;
  }
  return true;
}

// A layer, and the weights into it from the one below.
struct Stage {
  ConsecutiveParameters parameters;  // of a layer that is summed out, the positive ones alone
  Consecutive scale;
  Buffer<float> panels;  // [tile][lower unit][64]; absent if the weights are read in place
  int64_t sent_at;       // where a worker's scratch holds the rows times the scale
};

class Scorer {
 public:
  Scorer(const Problem& problem, int given, const Runtime& runtime)
      : problem_(problem), given_(given), runtime_(runtime) {
    int64_t units = 0;
    for (int l = 0; l < problem.n_layers; ++l) {
      const int64_t own = problem.layers[l].units;
      units += own;
      row_cost_ += kRowCost + own * (l < given ? kReadCost / 4 : kDrawCost);
      if (l > 0) by_tiles_ |= is_wide(problem.layers[l - 1].units, own);
      if (l > 0) row_cost_ += double(problem.layers[l - 1].units) * divide_up(own, 16) * 16;
    }
    const int64_t most = std::clamp(kBlockValues / units / kBand * kBand, kBand, kMostRows);
    const int64_t blocks = divide_up(problem.rows, most * runtime.workers()) * runtime.workers();
    block_rows_ = by_tiles_
                      ? problem.rows
                      : std::min(divide_up(problem.rows, blocks * kBand) * kBand, problem.rows);
    stages_.reserve(problem.n_layers);
    for (int l = 0; l < problem.n_layers; ++l) add_stage(l);
  }

  bool has_positive_parameters() const {
    using Limits = std::numeric_limits<float>;
    int good = 1;
    for (int l = 0; l < problem_.n_layers; ++l) {
      const Layer& layer = problem_.layers[l];
      for (int k = 0; k < kMostParameters; ++k) {
        const float* x = stages_[l].parameters.data[k];
        for (int64_t i = 0, end = must_be_positive(layer, k) ? layer.units : 0; i < end; ++i)
          good &= (x[i] >= Limits::min()) & (x[i] <= Limits::max());
      }
    }
    return good;
  }

  void write(float* energies) const {
    const int64_t blocks = divide_up(problem_.rows, block_rows_);
    const Buffer<float> scratch(std::min(blocks, runtime_.workers()) * room_ + 1);
    const auto score_block = [&](int64_t block, int64_t worker) {
      const int64_t first = block * block_rows_,
                    rows = std::min(block_rows_, problem_.rows - first);
      double totals[kMostRows];
      std::fill_n(totals, rows, 0.0);
      score(first, rows, scratch.at(worker * room_), totals);
      std::copy_n(totals, rows, energies + first);
    };
    blocks == 1 ? score_block(0, 0)
                : runtime_.share(blocks, row_cost_ * problem_.rows, score_block);
  }

 private:
  void add_stage(int l) {
    const Layer& layer = problem_.layers[l];
    const auto row = [&](const Operand<float>& x, bool checked = false) {
      return Matrix{l < given_ || checked ? x.data : nullptr, 0, x.unit_stride};
    };
    const auto parameter = [&](int k) {
      return row(layer.parameters[k], must_be_positive(layer, k));
    };
    stages_.push_back({{parameter, layer.units}, {row(layer.scale), layer.units}, {}, room_});
    if (stages_[l].scale.data) room_ += block_rows_ * layer.units;
    if (l == 0) return;
    const Layer& lower = problem_.layers[l - 1];
    const Weight& weight = problem_.weights[l - 1];
    const bool scattered = weight.upper_stride != 1 && layer.units > 1;
    if (!scattered && (problem_.rows <= kFewRows || weight.lower_stride <= kFarApart)) return;
    const int64_t tiles = tiles_of(layer), size = lower.units * kTile;
    const Buffer<float>& panels = stages_[l].panels = Buffer<float>(tiles * size);
    runtime_.each(tiles, kReadCost * tiles * size, [&](int64_t tile) {
      runtime_.kernels->pack_floats(
          {&lower, &layer, tile, weight.data, weight.lower_stride, weight.upper_stride}, 0,
          lower.units, panels.at(tile * size));
    });
  }

  bool is_lone_and_long(int l) const {
    return problem_.rows == 1 && l < given_ && problem_.layers[l].units >= kLongRow &&
           problem_.weights[l - 1].upper_stride == 1;
  }

  double couple_lone(int l, const float* lower, const float* upper) const {
    const Weight& weight = problem_.weights[l - 1];
    const int64_t depth = problem_.layers[l - 1].units, width = problem_.layers[l].units;
    std::vector<double> parts(divide_up(depth, kLoneDepth));
    runtime_.each(parts.size(), (1 + kFetchCost) * depth * width, [&](int64_t part) {
      const int64_t first = part * kLoneDepth;
      parts[part] = runtime_.kernels->couple_lone(
          lower + first, std::min(kLoneDepth, depth - first),
          weight.data + first * weight.lower_stride, weight.lower_stride, upper, width);
    });
    return std::accumulate(parts.begin(), parts.end(), 0.0);
  }

  void score(int64_t first, int64_t rows, float* scratch, double* totals) const {
    const Kernels& kernels = *runtime_.kernels;
    Matrix lower;
    for (int l = 0; l < problem_.n_layers; ++l) {
      const Layer& layer = problem_.layers[l];
      const Stage& stage = stages_[l];
      Matrix own;
      if (l < given_) {
        own = {layer.state.row(first), layer.state.n_axes ? layer.state.axes[0].stride : 0, 1};
        kernels.add_energies({layer.kind, own, rows, layer.units, stage.parameters.data,
                              stage.scale.data, scratch + stage.sent_at, totals});
        if (stage.scale.data) own = {scratch + stage.sent_at, layer.units, 1};
      }
      if (l > 0) couple(l, first, rows, lower, own, totals);
      lower = own;
    }
  }

  // Adds what passes between a layer and the one below, which sends `lower`.
  void couple(int l, int64_t first, int64_t rows, Matrix lower, Matrix own, double* totals) const {
    const Layer& layer = problem_.layers[l];
    const int64_t tiles = tiles_of(layer);
    if (is_lone_and_long(l)) {
      const double product = couple_lone(l, lower.data, own.data);
      // There an infinite upper unit meets partial sums of both signs. A tile sums them first.
      if (!std::isnan(product)) {
        totals[0] -= product;
        return;
      }
    }
    if (by_tiles_) {
      std::vector<double> parts(tiles * rows);
      const double weights = double(problem_.layers[l - 1].units) * layer.units;
      runtime_.each(tiles, (rows + kFetchCost) * weights, [&](int64_t tile) {
        double part[kFewRows] = {};
        score_tile(l, {&layer, tile, first, rows}, lower, own, part);
        std::copy_n(part, rows, &parts[tile * rows]);
      });
      for (int64_t tile = 0; tile < tiles; ++tile) {
        for (int64_t r = 0; r < rows; ++r) totals[r] += parts[tile * rows + r];
      }
    } else {
      for (int64_t tile = 0; tile < tiles; ++tile)
        score_tile(l, {&layer, tile, first, rows}, lower, own, totals);
    }
  }

  void score_tile(int l, const Patch& patch, Matrix lower, Matrix own, double* totals) const {
    alignas(64) float sums[kMostRows * kTile];
    const Weight& weight = problem_.weights[l - 1];
    const int64_t depth = problem_.layers[l - 1].units, column = patch.tile * kTile;
    const float* panel = stages_[l].panels.at(column * depth);
    const int width = width_at(column, patch.layer->units);
    // The next block's energies would otherwise wait for memory, with nothing to compute.
    const bool fetches = patch.tile == 0 && depth > kShortSide && !stages_[l - 1].scale.data &&
                         patch.first_row + patch.rows < problem_.rows;
    const int64_t ahead = fetches ? block_rows_ * lower.down : 0;
    // Scoring reads on beyond the last unit.
    if (l == given_ && width < kTile) std::fill_n(sums, patch.rows * kTile, 0.0f);
    runtime_.kernels->couple({lower, patch.rows, depth, panel ? panel : weight.data + column,
                              panel ? kTile : weight.lower_stride, width, sums, own.from(0, column),
                              totals, ahead});
    const Inflow below = {sums, nullptr, {}};
    if (l == given_) runtime_.kernels->score({patch, &below, true, totals});
  }

  const Problem& problem_;
  const int given_;  // layers; any other is summed out
  const Runtime& runtime_;
  std::vector<Stage> stages_;
  int64_t block_rows_, room_ = 0;
  double row_cost_ = 0;
  bool by_tiles_ = false;  // threads divide the tiles of one block, and not the rows
};

}  // namespace

bool score_narrow(const Problem& problem, bool summed_out, float* energies,
                  const Runtime& runtime) {
  const int given = problem.n_layers - summed_out;
  if (!suits(problem, given)) return false;
  const Scorer scorer(problem, given, runtime);
  if (!scorer.has_positive_parameters()) return false;
  runtime.poll();
  scorer.write(energies);
  return true;
}

}  // namespace fastrbm::cpu
