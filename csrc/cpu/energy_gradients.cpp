#include "cpu/energy_gradients.h"

#include <numeric>

#include "cpu/buffer.h"
#include "cpu/masked.h"
#include "cpu/operands.h"
#include "cpu/outer.h"

namespace fastrbm::cpu {
namespace {

// A task takes this many units, whose float sums are handed on to doubles every so many rows.
constexpr int64_t kSpan = 1024, kSummedRows = 32;

// Touching a value once, in multiply-adds.
constexpr double kTouchCost = 8;

// For fewer rows, upper units or multiply-adds, looking for zeros costs more than it can save.
constexpr int64_t kSparseRows = 32, kSparseUnits = 64;
constexpr double kSparseProduct = 1 << 21;

// Up to this many rows, the gradient in wide weights is a thin product.
constexpr int64_t kThinRows = 64;

// Rows that are a matrix of the caller's, or that were made from one.
struct Values {
  Matrix matrix;
  Buffer<float> own;
};

class Differentiator {
 public:
  Differentiator(const std::vector<GradientLayer>& layers, int64_t rows, Matrix grad,
                 const Runtime& runtime)
      : layers_(layers), rows_(rows), runtime_(runtime), factors_(rows) {
    for (int64_t r = 0; r < rows; ++r) factors_[r] = -grad(r, 0);
    for (const GradientLayer& layer : layers) {
      const Consecutive scale(layer.scale.value, layer.units);
      const auto scaled = [by = scale.data](int64_t, int64_t i, float x) { return x * by[i]; };
      sent_.push_back(scale.data ? mapped<false>(layer.state, layer.units, scaled)
                                 : Values{layer.state, {}});
    }
  }

  void of_weight(size_t l) const {
    const int64_t below = layers_[l - 1].units, above = layers_[l].units;
    const Matrix lower = sent_[l - 1].matrix, upper = sent_[l].matrix;
    float* out = layers_[l].of_weight;
    if (rows_ >= kSparseRows && above >= kSparseUnits &&
        double(rows_) * below * above >= kSparseProduct &&
        sum_outer_products({rows_, below, above, lower, upper, {factors_.data(), 1, 0}}, out,
                           runtime_))
      return;
    if (rows_ <= kThinRows && above >= kTile) return write_thin(lower, upper, below, above, out);
    const bool up = above <= below;
    const Values weighed = mapped<true>(up ? upper : lower, up ? above : below,
                                        [](int64_t, int64_t, float x) { return x; });
    multiply((up ? lower : weighed.matrix).transposed(), up ? weighed.matrix : upper,
             {below, rows_, above}, out, runtime_);
  }

  void of_units(size_t l) const {
    const GradientLayer& layer = layers_[l];
    const int64_t units = layer.units;
    const Traits traits = traits_of(layer.kind);
    const bool of_parameters = std::any_of(layer.parameters, layer.parameters + traits.parameters,
                                           [](const Differentiated& x) { return x.gradient; });
    const bool needs_field = layer.of_state || layer.scale.gradient ||
                             (of_parameters && layer.summed_out && traits.needs_input);
    const Buffer<float> received_sums = needs_field ? received(l) : Buffer<float>();
    const ConsecutiveParameters parameters([&](int k) { return layer.parameters[k].value; }, units);
    const Consecutive scale(layer.scale.value, units);
    const float* field = received_sums.at(0);
    add_up(layer, layer.scale,
           [=](int64_t r, int64_t i, float x) { return x * field[r * units + i]; });
    if (traits.storage == Storage::kReal) {
      const Derivatives job = {
          layer.kind, layer.state, {field, units, 1}, rows_,      units,
          0,          units,       parameters.data,   scale.data, factors_.data()};
      if (of_parameters) of_real_parameters(layer, job);
      if (layer.of_state) of_real_state(layer, job);
      return;
    }
    add_up(layer, layer.parameters[0], [](int64_t, int64_t, float x) { return x; });
    if (!layer.of_state) return;
    const std::vector<float> ones(scale.data ? 0 : units, 1.0f);
    const float *by = scale.data ? scale.data : ones.data(), *bias = parameters.data[0];
    map<true>(layer.state, units, layer.of_state,
              [=](int64_t r, int64_t i, float) { return by[i] * field[r * units + i] + bias[i]; });
  }

 private:
  static Derivatives of_rows(Derivatives job, int64_t first, int64_t end) {
    job.state = job.state.from(first, 0), job.field = job.field.from(first, 0);
    job.rows = end - first, job.factors += first;
    return job;
  }

  void of_real_parameters(const GradientLayer& layer, const Derivatives& job) const {
    const Traits traits = traits_of(layer.kind);
    const int64_t units = layer.units;
    // Means that need the input cost as much as draws, and are worth dividing finely.
    const bool costly = layer.summed_out && traits.needs_input;
    const int64_t span = costly ? kTile : kSpan;
    const double cost = (costly ? kDrawCost : kTouchCost) * traits.parameters * rows_ * units;
    std::vector<double> totals(traits.parameters * units);
    runtime_.each(divide_up(units, span), cost, [&](int64_t task) {
      for (int64_t row = 0; row < rows_; row += kSummedRows) {
        Derivatives band = of_rows(job, row, std::min(row + kSummedRows, rows_));
        band.first = task * span, band.end = std::min(band.first + span, units);
        runtime_.kernels->add_statistics(band, layer.summed_out, totals.data());
      }
    });
    for (int k = 0; k < traits.parameters; ++k)
      give(layer.parameters[k], &totals[k * units], units);
  }

  void of_real_state(const GradientLayer& layer, const Derivatives& job) const {
    const int64_t tasks = std::min(rows_, runtime_.workers());
    runtime_.each(tasks, kTouchCost * rows_ * layer.units, [&](int64_t task) {
      const int64_t first = rows_ * task / tasks, end = rows_ * (task + 1) / tasks;
      runtime_.kernels->write_state_gradients(of_rows(job, first, end),
                                              layer.of_state + first * layer.units);
    });
  }

  static void give(const Differentiated& parameter, const double* totals, int64_t units) {
    if (!parameter.gradient) return;
    if (parameter.is_single) {
      *parameter.gradient = std::accumulate(totals, totals + units, 0.0);
    } else {
      std::copy_n(totals, units, parameter.gradient);
    }
  }

  // A product of few rows takes as long as writing it, which is fastest from end to end.
  void write_thin(Matrix lower, Matrix upper, int64_t below, int64_t above, float* out) const {
    const Buffer<float> right(divide_up(above, kTile) * rows_ * kTile);
    float* to = right.at(0);
    for (int64_t first = 0; first < above; first += kTile) {
      const int width = width_at(first, above);
      for (int64_t r = 0; r < rows_; ++r, to += kTile) {
        const float *x = upper.from(r, first).data, factor = factors_[r];
        for (int i = 0; i < width; ++i) to[i] = factor * x[i];
        std::fill(to + width, to + kTile, 0.0f);
      }
    }
    const int64_t tasks = std::min(below, runtime_.workers());
    runtime_.each(tasks, (rows_ + kTouchCost / 2) * below * above, [&](int64_t task) {
      const int64_t first = below * task / tasks, end = below * (task + 1) / tasks;
      runtime_.kernels->multiply_thin({lower.transposed().from(first, 0), int(end - first), rows_,
                                       right.at(0), above, out + first * above});
    });
  }

  // Writes term(row, unit, value) for each value, times the row's factor if it is `Weighed`.
  template <bool Weighed, class Term>
  void map(Matrix from, int64_t units, float* out, const Term& term) const {
    const int64_t tasks = std::min(rows_, runtime_.workers());
    runtime_.each(tasks, kTouchCost * rows_ * units, [&](int64_t task) {
      // The loop is vectorised only if no store can reach what it reads.
      const Term own = term;
      const int64_t width = units;
      for (int64_t r = rows_ * task / tasks, end = rows_ * (task + 1) / tasks; r < end; ++r) {
        const float *x = from.data + r * from.down, factor = Weighed ? factors_[r] : 1.0f;
        float* to = out + r * width;
        for (int64_t i = 0; i < width; ++i) to[i] = factor * own(r, i, x[i]);
      }
    });
  }

  template <bool Weighed, class Term>
  Values mapped(Matrix from, int64_t units, const Term& term) const {
    Buffer<float> own(rows_ * units);
    map<Weighed>(from, units, own.at(0), term);
    return {{own.at(0), units, 1}, std::move(own)};
  }

  // Adds up the weights that the indices pick. That is cheaper than a product, and passes over the
  // other categories.
  void gather(const GradientLayer& sites, Matrix weight, int64_t units, float* out) const {
    const int64_t count = sites.units / sites.categories;
    runtime_.each(rows_, kTouchCost / 2 * rows_ * count * units, [&](int64_t r) {
      float* __restrict sums = out + r * units;
      std::fill_n(sums, units, 0.0f);
      for (int64_t site = 0; site < count; ++site) {
        const int64_t unit = site * sites.categories + sites.indices[r * sites.index_pitch + site];
        const float* from = weight.from(unit, 0).data;
        for (int64_t i = 0; i < units; ++i) sums[i] += from[i * weight.across];
      }
    });
  }

  // The sum over a layer's neighbours.
  Buffer<float> received(size_t l) const {
    const int64_t units = layers_[l].units;
    Buffer<float> total;
    for (const size_t other : {l - 1, l + 1}) {
      if (other >= layers_.size()) continue;
      const Matrix weight = other < l ? layers_[l].weight : layers_[other].weight.transposed();
      Buffer<float> part(rows_ * units);
      if (layers_[other].indices) {
        gather(layers_[other], weight, units, part.at(0));
      } else {
        multiply(sent_[other].matrix, weight, {rows_, layers_[other].units, units}, part.at(0),
                 runtime_);
      }
      if (float* sum = total.at(0)) {
        std::transform(sum, sum + rows_ * units, part.at(0), sum, std::plus<float>());
      } else {
        total = std::move(part);
      }
    }
    return total;
  }

  // Makes a parameter's gradient the sum over the rows of term(row, unit, value) times the factor.
  template <class Term>
  void add_up(const GradientLayer& layer, const Differentiated& parameter, const Term& term) const {
    if (!parameter.gradient) return;
    std::vector<double> totals(layer.units);
    runtime_.each(
        divide_up(layer.units, kSpan), kTouchCost * rows_ * layer.units, [&](int64_t span) {
          const int64_t first = span * kSpan, width = std::min(kSpan, layer.units - first);
          float sums[kSpan];
          for (int64_t band = 0; band < rows_; band += kSummedRows) {
            std::fill_n(sums, width, 0.0f);
            const auto weighed = [&](int64_t r) {
              return [=, x = layer.state.from(r, first).data, factor = factors_[r]](int64_t i) {
                return factor * term(r, first + i, x[i]);
              };
            };
            int64_t r = band;
            // One row at a time would leave the memory idle.
            for (; r + 4 <= std::min(band + kSummedRows, rows_); r += 4) {
              const auto a = weighed(r), b = weighed(r + 1), c = weighed(r + 2), d = weighed(r + 3);
              for (int64_t i = 0; i < width; ++i) sums[i] += (a(i) + b(i)) + (c(i) + d(i));
            }
            for (; r < std::min(band + kSummedRows, rows_); ++r) {
              const auto one = weighed(r);
              for (int64_t i = 0; i < width; ++i) sums[i] += one(i);
            }
            for (int64_t i = 0; i < width; ++i) totals[first + i] += sums[i];
          }
        });
    give(parameter, totals.data(), layer.units);
  }

  const std::vector<GradientLayer>& layers_;
  const int64_t rows_;
  const Runtime& runtime_;
  std::vector<float> factors_;
  std::vector<Values> sent_;  // each layer's state times its scale
};

}  // namespace

void energy_gradients(const std::vector<GradientLayer>& layers, int64_t rows, Matrix grad,
                      const Runtime& runtime) {
  const Differentiator differentiator(layers, rows, grad, runtime);
  for (size_t l = 0; l < layers.size(); ++l) {
    if (layers[l].of_weight) differentiator.of_weight(l);
    differentiator.of_units(l);
  }
}

}  // namespace fastrbm::cpu
