#include "cpu/deep_descent.h"

#include "cpu/buffer.h"

namespace fastrbm::cpu {
namespace {

// So few rows wait for the weights at any size. More are taken up to this many multiply-adds, where
// starting on a layer costs as much as some more units.
constexpr int64_t kFewRows = 24;
constexpr double kMostProducts = 1 << 18, kLayerCost = 16;

// Every layer's rows as [tile][row][64]: the even ones as given, and the odd ones at their means.
class Completed {
 public:
  Completed(const DeepContrast& job, const Runtime& runtime)
      : job_(job), runtime_(runtime), kernels_(*runtime.kernels), rows_(job.rows[0] + job.rows[1]) {
    int64_t most = 0;
    for (const DeepLayer& layer : job.layers) {
      const int64_t size = divide_up(layer.units, kTile) * rows_ * kTile;
      std::fill_n(values_.emplace_back(size).at(0), size, 0.0f);
      most = std::max(most, size);
    }
    weighed_ = Buffer<float>(most);
    for (size_t l = 0; l < values_.size(); l += 2) load(l);
    for (size_t l = 1; l < values_.size(); l += 2)
      in_spans(l, l - 1, [&](int64_t first, int64_t end) { infer(l, first, end); });
  }

  // Moves a layer's bias, and the weights from the layer below.
  void move(size_t l, float rate) const {
    const DeepLayer& own = job_.layers[l];
    const float *from = values_[l].at(0), one = 1;
    float* to = weighed_.at(0);
    for (int64_t first = 0; first < own.units; first += kTile) {
      for (int64_t row = 0; row < rows_; ++row, from += kTile, to += kTile) {
        const float factor = rate * job_.shares(0, row);
        for (int j = 0; j < kTile; ++j) to[j] = factor * from[j];
      }
    }
    kernels_.multiply_thin({{&one, 0, 0}, 1, rows_, weighed_.at(0), own.units, own.bias, true});
    if (l == 0) return;
    const DeepLayer& below = job_.layers[l - 1];
    in_spans(l - 1, l, [&](int64_t first, int64_t end) {
      for (int64_t tile = first; tile < end; ++tile) {
        const Matrix left = {at(l - 1, tile), 1, kTile};
        kernels_.multiply_thin({left, width_at(tile * kTile, below.units), rows_, weighed_.at(0),
                                own.units, below.weight + tile * kTile * own.units, true});
      }
    });
  }

 private:
  float* at(size_t l, int64_t tile) const { return values_[l].at(tile * rows_ * kTile); }

  // Gives each thread a span of a layer's tiles, to work on the weights to the `other`.
  template <class Work>
  void in_spans(size_t l, size_t other, const Work& work) const {
    const int64_t units = job_.layers[l].units, tiles = divide_up(units, kTile);
    const int64_t spans = std::min(tiles, runtime_.workers());
    runtime_.each(spans, (rows_ + kFetchCost) * units * job_.layers[other].units,
                  [&](int64_t i) { work(tiles * i / spans, tiles * (i + 1) / spans); });
  }

  void load(size_t l) const {
    const DeepLayer& layer = job_.layers[l];
    float* to = at(l, 0);
    for (int64_t first = 0; first < layer.units; first += kTile) {
      const int width = width_at(first, layer.units);
      for (const int phase : {0, 1}) {
        for (int64_t row = 0; row < job_.rows[phase]; ++row, to += kTile) {
          for (int j = 0; j < width; ++j) to[j] = layer.phases[phase](row, first + j);
        }
      }
    }
  }

  void infer(size_t l, int64_t first, int64_t end) const {
    const DeepLayer& own = job_.layers[l];
    Layer source, target;
    target.units = own.units;
    const auto add = [&](size_t from, const float* weights, int64_t down, int64_t across) {
      source.units = job_.layers[from].units;
      const Strip strip = {&source, &target, first, weights, down, across};
      kernels_.sum_in_place({source.units, rows_, nullptr, nullptr, at(from, 0)},
                            {{strip, nullptr, 0, source.units, at(l, first)}, end, false},
                            at(l, first));
    };
    add(l - 1, job_.layers[l - 1].weight, own.units, 1);
    if (own.weight) add(l + 1, own.weight, 1, job_.layers[l + 1].units);
    for (int64_t tile = first; tile < end; ++tile) {
      target.units = width_at(tile * kTile, own.units);
      target.location = {own.bias + tile * kTile, 1};
      Draw means = {{&target, 0, 0, rows_}, {{at(l, tile), nullptr, {}}}, 1};
      means.sinks.values = at(l, tile);
      kernels_.relax(means);  // A NaN passes into the parameters, as it would by autograd.
    }
  }

  const DeepContrast& job_;
  const Runtime& runtime_;
  const Kernels& kernels_;
  const int64_t rows_;
  std::vector<Buffer<float>> values_;
  Buffer<float> weighed_;  // a layer's rows times their shares of the step
};

}  // namespace

bool descend_deep(const DeepContrast& job, float rate, const Runtime& runtime) {
  const int64_t rows = job.rows[0] + job.rows[1];
  double products = 0;
  for (size_t l = 1; l < job.layers.size(); ++l)
    products += (job.layers[l - 1].units + kLayerCost) * (job.layers[l].units + kLayerCost);
  if (rows > kFewRows && products * rows > kMostProducts) return false;
  const Completed completed(job, runtime);
  for (size_t l = 0; l < job.layers.size(); ++l) completed.move(l, rate);
  return true;
}

}  // namespace fastrbm::cpu
