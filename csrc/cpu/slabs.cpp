// Dividing spike-and-slab chains among threads: each takes a block of them through many sweeps.
#include "cpu/slabs.h"

#include <cfloat>
#include <vector>

#include "cpu/buffer.h"

namespace fastrbm::cpu {
namespace {

// Enough rows to pay for reading the weights, and few enough that a tile's sums stay near L1.
constexpr int64_t kBlockRows = 96;

bool within(Matrix matrix, int64_t rows, int64_t columns, float low, float high) {
  if (matrix.down == 1 && matrix.across != 1) {
    matrix = matrix.transposed();
    std::swap(rows, columns);
  }
  int good = 1;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const float value = matrix(i, j);
      good &= (value >= low) & (value <= high);
    }
  }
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
                FLT_MAX) &&
         (!model.modulation.data ||
          within(model.modulation, visibles, model.spike.units, 0, FLT_MAX));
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
    return {
        first_row,    rows,        visibles.at(0), squares.at(0),
        spikes.at(0), slabs.at(0), sums.at(0),     log_weights ? log_weights + first_row : nullptr};
  }
};

}  // namespace

void spike_slab_sweeps(const SlabModel& model, Key key, int64_t steps, const float* betas,
                       double* log_weights, const Runtime& runtime) {
  if (!is_defined(model, steps, betas)) throw BadValue("a parameter is out of its range");
  if (model.rows == 0) return;
  if (betas) std::fill_n(log_weights, model.rows, 0.0);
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
