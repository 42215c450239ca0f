// Dividing spike-and-slab chains among threads: each takes a block of them through many sweeps.
// Few chains, or those of a large model, stay together, and the threads divide the weights instead.
#include "cpu/slabs.h"

#include <cfloat>
#include <vector>

#include "cpu/buffer.h"

namespace fastrbm::cpu {
namespace {

// Enough rows to pay for reading the weights, and few enough that a tile's sums stay near L1.
constexpr int64_t kBlockRows = 96;

// Up to this many chains read the weights where those lie.
constexpr int64_t kFewRows = 24;

// With this many weights, which each thread would else fetch, blocks of up to this many rows go
// through one after another.
constexpr int64_t kMostTogether = 384;
constexpr double kManyWeights = 1 << 20;

bool within(Matrix matrix, int64_t rows, int64_t columns, float low, float high) {
  int good = 1;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const float value = matrix(i, j);
      good &= (value >= low) & (value <= high);
    }
  }
  return good;
}

bool has_runs(Matrix matrix) { return !matrix.data || matrix.down == 1 || matrix.across == 1; }

// Checks the modulation of one tile of visibles.
bool is_band_in_range(const SlabModel& model, int64_t tile, const Kernels& kernels) {
  const Matrix band = model.modulation.from(tile * kTile, 0);
  const int64_t rows = std::min<int64_t>(kTile, model.visible.units - tile * kTile),
                columns = model.spike.units;
  if (band.across == 1) return kernels.are_in_range(band.data, band.down, rows, columns);
  if (band.down == 1) return kernels.are_in_range(band.data, band.across, columns, rows);
  return within(band, rows, columns, 0, FLT_MAX);
}

bool is_modulation_in_range(const SlabModel& model, const Runtime& runtime) {
  std::atomic<bool> good{true};
  const int64_t bands = model.modulation.data ? tiles_of(model.visible) : 0;
  runtime.each(bands, 4.0 * model.visible.units * model.spike.units, [&](int64_t tile) {
    if (!is_band_in_range(model, tile, *runtime.kernels)) good = false;
  });
  return good;
}

// A visible, a weight or a slab's mean that is not finite shows in the first draw.
bool is_defined(const SlabModel& model, int64_t steps, const float* betas) {
  const int64_t visibles = model.visible.units;
  for (int64_t r = 0; model.beta.data && r < model.rows; ++r) {
    if (!within({model.beta.row(r)}, 1, 1, 0, 1)) return false;
  }
  return (!betas || within({betas, 0, 1}, 1, steps + 1, 0, 1)) &&
         within({model.precision.data, 0, model.precision.unit_stride}, 1, visibles, FLT_MIN,
                FLT_MAX);
}

// The weight and the modulation, packed for one direction.
class Panels {
 public:
  Panels(const SlabModel& model, bool up, bool stored, const Runtime& runtime)
      : tiles(tiles_of(up ? model.spike : model.visible)),
        inputs_((up ? model.visible : model.spike).units),
        count_(!stored                 ? 0
               : model.modulation.data ? 2
                                       : 1) {
    if (!stored) return;
    buffer_ = Buffer<float>(count_ * tiles * inputs_ * kTile);
    runtime.each(count_ * tiles, kReadCost * count_ * tiles * inputs_ * kTile, [&](int64_t i) {
      const int which = int(i / tiles);
      runtime.kernels->pack_floats(slab_strip(model, which, up, i % tiles), 0, inputs_,
                                   at(which, i % tiles));
    });
  }

  // Null if it is not stored.
  float* at(int which, int64_t tile) const {
    return which < count_ ? buffer_.at((which * tiles + tile) * inputs_ * kTile) : nullptr;
  }

  const int64_t tiles;

 private:
  int64_t inputs_;
  int count_;
  Buffer<float> buffer_;
};

// The memory of one thread's chains.
struct Scratch {
  Buffer<float> visibles, squares, slabs, sums;
  Buffer<uint64_t> spikes;

  Scratch(const SlabModel& model, int64_t rows)
      : visibles(tiles_of(model.visible) * rows * kTile),
        slabs(tiles_of(model.spike) * rows * kTile),
        sums(2 * rows * kTile),
        spikes(tiles_of(model.spike) * rows) {
    if (model.modulation.data) squares = Buffer<float>(tiles_of(model.visible) * rows * kTile);
  }

  SlabChains chains(int64_t first_row, int64_t rows, double* log_weights) const {
    return {first_row,
            rows,
            visibles.at(0),
            squares.at(0),
            spikes.at(0),
            slabs.at(0),
            {sums.at(0), sums.at(rows * kTile)},
            log_weights ? log_weights + first_row : nullptr};
  }
};

// A block of chains whose tiles the threads divide. The first sweep also checks the modulation.
class Together {
 public:
  Together(const SlabModel& model, const Panels (&panels)[2], int64_t first_row, int64_t rows,
           const Runtime& runtime)
      : model_(model),
        runtime_(runtime),
        kernels_(*runtime.kernels),
        panels_(panels),
        in_place_(model.rows <= kFewRows),
        patch_(rows * kTile),
        widest_(std::max(tiles_of(model.spike), tiles_of(model.visible))),
        scratch_(model, rows),
        chains_(scratch_.chains(first_row, rows, nullptr)),
        sums_(2 * widest_ * patch_),
        changes_(tiles_of(model.spike) * rows) {
    if (in_place_) {
      sent_ = Buffer<float>(2 * tiles_of(model.spike) * patch_);
      chains_.gated = sent_.at(0), chains_.fired = sent_.at(tiles_of(model.spike) * patch_);
    }
    runtime.each(tiles_of(model.visible), kReadCost * rows * model.visible.units,
                 [&](int64_t tile) { kernels_.load_visibles(model, chains_, tile); });
  }

  // False if the modulation is out of range or a draw has failed.
  bool sweep(Key key, const float* betas, double* log_weights, bool first, bool last) {
    const int64_t rows = chains_.rows, changes = tiles_of(model_.spike) * rows;
    if (betas) std::fill_n(changes_.at(0), changes, 0.0);
    for (const bool up : {true, false}) {
      const bool screens = first && !up && model_.modulation.data;
      const Panels& panels = panels_[up];
      if (in_place_) sum_in_place(up, screens);
      const double draws = kDrawCost * panels.tiles * patch_;
      runtime_.each(panels.tiles, in_place_ ? draws : draws + products(), [&](int64_t tile) {
        SlabDraw job = {&model_, chains_, tile,      {panels.at(0, tile), panels.at(1, tile)},
                        key,     betas,   in_place_, last};
        for (const int which : {0, 1}) job.chains.sums[which] = sums(which, tile);
        if (up && betas) job.chains.log_weights = changes_.at(tile * rows);
        if (!(up ? kernels_.draw_slabs : kernels_.draw_visibles)(job)) good_ = false;
        if (screens && !in_place_ && !is_band_in_range(model_, tile, kernels_)) good_ = false;
      });
    }
    for (int64_t i = 0; betas && i < changes; ++i)
      log_weights[chains_.first_row + i % rows] += *changes_.at(i);
    return good_;
  }

 private:
  int64_t matrices() const { return model_.modulation.data ? 2 : 1; }
  double products() const {
    return (chains_.rows + 4.0) * matrices() * model_.visible.units * model_.spike.units;
  }
  float* sums(int64_t which, int64_t tile) const {
    return sums_.at((which * widest_ + tile) * patch_);
  }

  void sum_in_place(bool up, bool screens) {
    const int64_t inputs = (up ? model_.visible : model_.spike).units, tiles = panels_[up].tiles;
    const int64_t spans =
        std::min(tiles, up ? divide_up(runtime_.workers(), matrices()) : runtime_.workers());
    const float* values[] = {up ? chains_.visibles : chains_.gated,
                             up ? chains_.squares : chains_.fired};
    runtime_.each(spans * matrices(), products(), [&](int64_t i) {
      const int64_t which = i % matrices(), span = i / matrices(), first = span * tiles / spans;
      const InPlace job = {{slab_strip(model_, which, up, first), nullptr, 0, inputs, nullptr},
                           (span + 1) * tiles / spans,
                           !up,
                           screens && which == 1};
      const Source source = {inputs, model_.rows, nullptr, nullptr, values[which]};
      if (!kernels_.sum_in_place(source, job, sums(which, first))) good_ = false;
    });
  }

  const SlabModel& model_;
  const Runtime& runtime_;
  const Kernels& kernels_;
  const Panels (&panels_)[2];  // down, up
  const bool in_place_;
  const int64_t patch_, widest_;
  const Scratch scratch_;
  SlabChains chains_;
  Buffer<float> sent_, sums_;
  Buffer<double> changes_;  // of the log-weights: [tile][row]
  std::atomic<bool> good_{true};
};

void sweep_together(const SlabModel& model, Key key, int64_t steps, const float* betas,
                    double* log_weights, const Runtime& runtime) {
  const bool stored = model.rows > kFewRows && steps > 1;
  const Panels panels[] = {{model, false, stored, runtime}, {model, true, stored, runtime}};
  const int64_t most = divide_up(model.rows, divide_up(model.rows, kMostTogether));
  for (int64_t row = 0; row < model.rows; row += most) {
    Together block(model, panels, row, std::min(most, model.rows - row), runtime);
    for (int64_t step = 0; step < steps; ++step) {
      if (!block.sweep(key_at(key, step, 0), betas ? betas + step : nullptr, log_weights,
                       row == 0 && step == 0, step + 1 == steps)) {
        throw BadValue("a modulation is out of range, or a draw is NaN or has overflowed");
      }
      runtime.poll();
    }
  }
}

}  // namespace

void spike_slab_sweeps(const SlabModel& model, Key key, int64_t steps, const float* betas,
                       double* log_weights, const Runtime& runtime) {
  const bool large = double(model.visible.units) * model.spike.units >= kManyWeights;
  const bool together = model.rows > 0 && (large || model.rows <= kFewRows) &&
                        has_runs(model.weight) && has_runs(model.modulation);
  if (!is_defined(model, steps, betas) || !(together || is_modulation_in_range(model, runtime))) {
    throw BadValue("a parameter is out of its range");
  }
  if (model.rows == 0) return;
  if (betas) std::fill_n(log_weights, model.rows, 0.0);
  if (together) return sweep_together(model, key, steps, betas, log_weights, runtime);
  const int64_t workers = std::min(runtime.workers(), model.rows);
  const int64_t teams = divide_up(model.rows, workers * kBlockRows);
  const int64_t block_rows = divide_up(model.rows, teams * workers);
  // A panel that a thread uses once is best packed just before, so that it never leaves the cache.
  const bool stored = steps > 1 || teams > 1;
  const Panels up(model, true, stored, runtime), down(model, false, stored, runtime);
  std::vector<Scratch> scratch;
  scratch.reserve(workers);
  for (int64_t i = 0; i < workers; ++i) scratch.emplace_back(model, block_rows);

  const Kernels& kernels = *runtime.kernels;
  const auto sweep = [&](const SlabChains& chains, int64_t step) {
    for (int64_t tile = 0; step == 0 && tile < down.tiles; ++tile) {
      kernels.load_visibles(model, chains, tile);
    }
    const auto half = [&](const Panels& panels, bool (*draw)(const SlabDraw&)) {
      bool good = true;
      for (int64_t tile = 0; good && tile < panels.tiles; ++tile) {
        good = draw({&model,
                     chains,
                     tile,
                     {panels.at(0, tile), panels.at(1, tile)},
                     key_at(key, step, 0),
                     betas ? betas + step : nullptr,
                     false,
                     step + 1 == steps});
      }
      return good;
    };
    return half(up, kernels.draw_slabs) && half(down, kernels.draw_visibles);
  };

  const double products =
      (model.modulation.data ? 4.0 : 2.0) * model.visible.units * model.spike.units;
  const double block_cost =
      block_rows * (products + kDrawCost * kTile * (2 * up.tiles + down.tiles));
  const int64_t stretch = 1 + int64_t(kPollInterval / block_cost);
  for (int64_t row = 0; row < model.rows; row += workers * block_rows) {
    const int64_t blocks = std::min(workers, divide_up(model.rows - row, block_rows));
    for (int64_t first = 0, end; first < steps; first = end) {
      end = first + std::min(stretch, steps - first);
      std::atomic<bool> failed{false};
      runtime.each(blocks, block_cost * blocks * (end - first), [&](int64_t b) {
        const int64_t own = row + b * block_rows, rows = std::min(block_rows, model.rows - own);
        const SlabChains chains = scratch[b].chains(own, rows, log_weights);
        for (int64_t step = first; step < end && !failed; ++step) {
          if (!sweep(chains, step)) failed = true;
        }
      });
      if (failed) throw BadValue("a field or a draw is NaN, or has overflowed");
      runtime.poll();
    }
  }
}

}  // namespace fastrbm::cpu
