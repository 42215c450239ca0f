// Dividing the rows of a gated step among threads, and ordering a MADE's units for its inverse.
#include "cpu/gated.h"

#include <utility>

#include "cpu/buffer.h"

namespace fastrbm::cpu {
namespace {

// Runs task(first row, rows, worker) over runs of at most `size` rows.
template <class Task>
void share_rows(const Runtime& runtime, int64_t rows, int size, double cost, const Task& task) {
  runtime.share(divide_up(rows, size), cost, [&](int64_t i, int64_t worker) {
    task(i * size, int(std::min<int64_t>(size, rows - i * size)), worker);
  });
}

// A layer's units in the order of their degrees.
struct Order {
  std::vector<std::pair<int64_t, int64_t>> units;  // the degree, and the place in the layer
  bool moved;

  template <class Degree>
  Order(int64_t count, const Degree& degree) : units(count) {
    for (int64_t u = 0; u < count; ++u) units[u] = {degree(u), u};
    moved = !std::is_sorted(units.begin(), units.end());
    if (moved) std::sort(units.begin(), units.end());
  }

  int64_t size() const { return int64_t(units.size()); }
  int64_t degree(int64_t u) const { return units[u].first; }
  int64_t place(int64_t u) const { return units[u].second; }
};

// What a SortedLayer points to. Weights are copied only if a unit on either side has moved.
class Sorted {
 public:
  Sorted(const MadeLayer& from, const Order& below, const Order& own, int64_t columns, bool last,
         Activation activation)
      : seen_(own.size()), ready_(columns + 1) {
    for (int64_t u = 0, k = 0; u < own.size(); ++u) {
      const int64_t degree = last ? own.degree(u) - 1 : own.degree(u);
      while (k < below.size() && below.degree(k) <= degree) ++k;
      *seen_.at(u) = k;
    }
    *ready_.at(0) = 0;
    for (int64_t d = 0, u = 0; d < columns; ++d) {
      while (u < own.size() && own.degree(u) < d + last) ++u;
      *ready_.at(d + 1) = u;
    }
    layer = {own.size(),  from.weight, from.bias, last ? Activation::kNone : activation,
             seen_.at(0), ready_.at(0)};
    if (!own.moved && !below.moved && below.size() > 0) return;

    // Each row is a bias and then the weights, so that there is an address even without any.
    const int64_t pitch = 1 + below.size();
    copy_ = Buffer<float>(1 + own.size() * pitch);
    for (int64_t u = 0; u < own.size(); ++u) {
      float* row = copy_.at(u * pitch);
      row[0] = from.bias(0, own.place(u));
      for (int64_t k = 0; k < *seen_.at(u); ++k)
        row[1 + k] = from.weight(own.place(u), below.place(k));
    }
    layer.bias = {copy_.at(0), 0, pitch};
    layer.weight = {copy_.at(1), pitch, 1};
  }

  SortedLayer layer;

 private:
  Buffer<int64_t> seen_, ready_;
  Buffer<float> copy_;
};

}  // namespace

void gated_affine(const GatedStep& step, float* y, float* log_det, const Runtime& runtime) {
  share_rows(runtime, step.rows, kGatedRows, kDrawCost * step.rows * step.columns,
             [&](int64_t first, int rows, int64_t) {
               runtime.kernels->gated_affine(step, first, rows, y, log_det);
             });
}

void gated_affine_gradients(const GatedStep& step, const GatedGradients& gradients,
                            const Runtime& runtime) {
  share_rows(runtime, step.rows, kGatedRows, kDrawCost * step.rows * step.columns,
             [&](int64_t first, int rows, int64_t) {
               runtime.kernels->gated_gradients(step, first, rows, gradients);
             });
}

void made_inverse(Matrix y, Matrix held, int64_t rows, int64_t columns,
                  const std::vector<MadeLayer>& layers, Activation activation, float* x,
                  const Runtime& runtime) {
  if (rows == 0 || columns == 0) return;
  std::vector<Sorted> storage;
  std::vector<SortedLayer> sorted;
  storage.reserve(layers.size());
  Order below(columns, [](int64_t d) { return d; });
  int64_t units = columns;
  double cost = 0;
  for (const MadeLayer& layer : layers) {
    const bool last = &layer == &layers.back();
    Order own(layer.units, [&](int64_t u) { return last ? u / 2 : layer.degrees[u]; });
    sorted.push_back(storage.emplace_back(layer, below, own, columns, last, activation).layer);
    units += layer.units;
    cost += layer.units * (0.5 * below.size() + kDrawCost);
    below = std::move(own);
  }

  const Inversion job = {y, held, x, columns, sorted.data(), int(sorted.size())};
  const int64_t bands = divide_up(rows, kBand);
  const Buffer<float> scratch(std::min(bands, runtime.workers()) * units * kBand);
  share_rows(runtime, rows, kBand, cost * bands * kBand,
             [&](int64_t first, int count, int64_t worker) {
               runtime.kernels->invert_band(job, first, count, scratch.at(worker * units * kBand));
             });
}

}  // namespace fastrbm::cpu
