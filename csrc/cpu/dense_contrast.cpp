#include "cpu/dense_contrast.h"

#include <cmath>
#include <vector>

#include "cpu/buffer.h"

namespace fastrbm::cpu {
namespace {

// Reading or writing a weight in an outer cache, in multiply-adds.
constexpr double kPassCost = 4;

// The most copies of the gradients. No result may depend on the threads, so neither does this.
constexpr int64_t kCopies = 16;

// Of a tile that is padded with zeros. Four running sums let the compiler use a vector.
float dot(const float* x, const float* y, int width) {
  float sums[4] = {};
  for (int first = 0; first < width; first += 4) {
    for (int i = 0; i < 4; ++i) sums[i] += x[first + i] * y[first + i];
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

class FewRows {
 public:
  FewRows(const Contrast& job, const Runtime& runtime)
      : job_(job),
        runtime_(runtime),
        rows_(job.rows()),
        bands_(divide_up(job.visibles, kTile)),
        tiles_(divide_up(job.hiddens, kTile)),
        cost_((rows_ + kPassCost) * job.visibles * job.hiddens),
        values_(bands_ * rows_ * kTile),
        means_(tiles_ * rows_ * kTile),
        factors_(rows_),
        energies_(tiles_ * rows_) {}

  // Finds the hidden means, times each row's share and `sign`.
  bool infer(float sign) {
    if (!load()) return false;
    for (int64_t row = 0; row < rows_; ++row) factors_[row] = sign * job_.shares(0, row);
    Layer visible, hidden;
    visible.units = job_.visibles, hidden.units = job_.hiddens;
    const Source source = {job_.visibles, rows_, nullptr, nullptr, values_.at(0)};
    in_shares(tiles_, [&](int64_t first, int64_t end) {
      const Matrix weight = job_.weight;
      const Strip strip = {&visible, &hidden, first, weight.data, weight.down, weight.across};
      runtime_.kernels->sum_in_place(source,
                                     {{strip, nullptr, 0, job_.visibles, nullptr}, end, true},
                                     means_.at(first * rows_ * kTile));
      for (int64_t tile = first; tile < end; ++tile) take_means(tile);
    });
    return true;
  }

  bool write_energies(float* out) const {
    std::vector<float> bias(bands_ * kTile);
    for (int64_t i = 0; i < job_.visibles; ++i) bias[i] = job_.visible_bias(0, i);
    for (int64_t row = 0; row < rows_; ++row) {
      double total = 0;
      for (int64_t band = 0; band < bands_; ++band) {
        total -= dot(values_.at((band * rows_ + row) * kTile), &bias[band * kTile],
                     width_at(band * kTile, job_.visibles));
      }
      for (int64_t tile = 0; tile < tiles_; ++tile) total += energies_[tile * rows_ + row];
      if (!std::isfinite(out[row] = total)) return false;
    }
    return true;
  }

  // Writes the sums over the rows of each statistic times its factor, or else adds them.
  void write_sums(float* weight, float* visible_bias, float* hidden_bias, bool adds) const {
    const auto multiply = runtime_.kernels->multiply_thin;
    const int64_t hiddens = job_.hiddens;
    const float one = 1;
    multiply({{&one, 0, 0}, 1, rows_, means_.at(0), hiddens, hidden_bias, adds});
    multiply({{factors_.data(), 0, 1}, 1, rows_, values_.at(0), job_.visibles, visible_bias, adds});
    in_shares(bands_, [&](int64_t first, int64_t end) {
      for (int64_t band = first; band < end; ++band) {
        multiply({{values_.at(band * rows_ * kTile), 1, kTile},
                  width_at(band * kTile, job_.visibles),
                  rows_,
                  means_.at(0),
                  hiddens,
                  weight + band * kTile * hiddens,
                  adds});
      }
    });
  }

 private:
  // Each thread takes the same share in every call, as it does in torch's optimisers, so that the
  // data are still in its cache.
  template <class Work>
  void in_shares(int64_t count, const Work& work) const {
    const int64_t shares =
        cost_ < Runtime::kLeastParallelCost ? 1 : std::min(count, runtime_.workers());
    runtime_.each(shares, cost_,
                  [&](int64_t i) { work(count * i / shares, count * (i + 1) / shares); });
  }

  bool load() {
    float* to = values_.at(0);
    int good = 1;
    if (job_.visibles % kTile)
      std::fill_n(values_.at((bands_ - 1) * rows_ * kTile), rows_ * kTile, 0.0f);
    for (int64_t first = 0; first < job_.visibles; first += kTile) {
      const int width = width_at(first, job_.visibles);
      for (const Batched& phase : job_.phases) {
        for (int64_t row = 0; row < phase.rows; ++row, to += kTile) {
          const Matrix from = phase.values.from(row, first);
          for (int i = 0; i < width; ++i) to[i] = from(0, i);
          if (job_.precision) {
            for (int i = 0; i < width; ++i) to[i] *= job_.precision[first + i];
          } else {
            for (int i = 0; i < width; ++i) good &= (to[i] >= 0) & (to[i] <= 1);
          }
        }
      }
    }
    return good;
  }

  // Replaces a tile's sums by its means times the factors.
  void take_means(int64_t tile) {
    const int width = width_at(tile * kTile, job_.hiddens);
    alignas(64) float means[kFewRows * kTile];
    float* sums = means_.at(tile * rows_ * kTile);
    score_tile(job_, tile, rows_, sums, means, &energies_[tile * rows_], *runtime_.kernels);
    for (int64_t row = 0; row < rows_; ++row) {
      const float factor = factors_[row];
      for (int j = 0; j < width; ++j) sums[row * kTile + j] = factor * means[row * width + j];
    }
  }

  const Contrast& job_;
  const Runtime& runtime_;
  const int64_t rows_, bands_, tiles_;  // bands of visible units, and tiles of hidden ones
  const double cost_;
  Buffer<float> values_, means_;  // [band or tile][row][64]
  std::vector<float> factors_;
  std::vector<double> energies_;  // [tile][row]
};

bool contrast_of_few(const Contrast& job, const Contrasted& out, bool adds,
                     const Runtime& runtime) {
  FewRows rows(job, runtime);
  if (!rows.infer(-1) || !rows.write_energies(out.energies)) return false;
  rows.write_sums(out.weight, out.visible_bias, out.hidden_bias, adds);
  return true;
}

}  // namespace

bool contrast_densely(const Contrast& job, const Contrasted& out, const Runtime& runtime) {
  if (job.rows() <= kFewRows) return contrast_of_few(job, out, false, runtime);
  // A part may get a row more than its share of each phase.
  const int64_t parts = divide_up(job.rows(), kFewRows - 2), copies = std::min(parts, kCopies);
  const int64_t weights = job.visibles * job.hiddens, size = weights + job.visibles + job.hiddens;
  const Buffer<float> sums(copies * size);
  Runtime serial;
  serial.kernels = runtime.kernels;
  std::atomic<bool> good{true};
  runtime.share(copies, job.rows() * (2.0 * weights + kDrawCost * kTile),
                [&](int64_t copy, int64_t) {
                  float* own = sums.at(copy * size);
                  for (int64_t index = copy; index < parts && good; index += copies) {
                    // A task must not throw. The caller's other way will meet the lack of memory,
                    // and report it.
                    try {
                      ContrastPart part(job, index, parts);
                      const Contrasted to = {part.energies.data(), own, own + weights,
                                             own + weights + job.visibles};
                      if (!contrast_of_few(part.job, to, index > copy, serial)) good = false;
                      part.place_energies(out.energies);
                    } catch (const std::bad_alloc&) {
                      good = false;
                    }
                  }
                });
  if (!good) return false;
  float* total = sums.at(0);
  for (int64_t copy = 1; copy < copies; ++copy)
    std::transform(total, total + size, sums.at(copy * size), total, std::plus<float>());
  std::copy_n(total, weights, out.weight);
  std::copy_n(total + weights, job.visibles, out.visible_bias);
  std::copy_n(total + weights + job.visibles, job.hiddens, out.hidden_bias);
  return true;
}

bool descend_densely(const Contrast& job, const Runtime& runtime) {
  FewRows rows(job, runtime);
  if (!rows.infer(1)) return false;
  const auto own = [](Matrix parameter) { return const_cast<float*>(parameter.data); };
  rows.write_sums(own(job.weight), own(job.visible_bias), own(job.hidden_bias), true);
  return true;
}

}  // namespace fastrbm::cpu
