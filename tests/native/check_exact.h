// Long runs against exact enumeration. Each comparison has a false-alarm rate of 1e-6 over the
// choice of key, and must also reject a slightly wrong model.
#pragma once

#include <numeric>

#include "calls.h"
#include "effort.h"
#include "oracle.h"
#include "report.h"

namespace check {

constexpr int64_t kChains = kBrief ? 2048 : 18432;

// The relative errors, in the weights and in Z, that so many chains must detect. They go as one
// over the root of kChains; the threshold for accepting the true model does not depend on them.
constexpr float kWeightError = kBrief ? 0.6f : 0.2f, kPartitionError = kBrief ? 0.15f : 0.05f;

constexpr double kFalseAlarm = 1e-6;

// A free unit is one bit of a cell: whether it lies above this.
constexpr double kCut = 0.5;

struct Tiny {
  Recipe recipe;
  size_t real_parity;  // all its real layers have this parity
};

inline std::vector<Tiny> tiny_models() {
  return {{{"BB", {3, 2}, 1, kChains}, 0},
          {{"BBBB", {1, 2, 1, 1}, 1, kChains, kScaled}, 0},
          {{"BBBB", {2, 2, 2, 2}, 1, kChains, kClamped}, 0},
          {{"GB", {2, 2}, 1, kChains, kScaled}, 0},
          {{"BG", {2, 2}, 1, kChains}, 1},
          {{"BD", {2, 2}, 1, kChains}, 1},
          {{"BR", {2, 2}, 1, kChains}, 1},
          {{"DB", {2, 2}, 1, kChains, kScaled}, 0},
          {{"GBGB", {2, 2, 1, 1}, 1, kChains, kScaled | kClamped}, 0}};
}

// All rows are one model from one start. A clamp holds the first unit of each layer that has two.
inline Model make_tiny(const Recipe& recipe, float weight_factor = 1) {
  Recipe single = recipe;
  single.inner = 1;
  Model model = make_model(single);
  model.inner = recipe.inner;
  for (const Layer& layer : model.layers) {
    for (int64_t i = 0; layer.clamp.data && i < layer.units; ++i) {
      layer.clamp.at(0, i) = i == 0 && layer.units > 1;
    }
  }
  for (const Array<float>& weight : model.weights) {
    // No coupling is so weak that an error in it would go unseen.
    for (int64_t i = 0; i < weight.shape[1] * weight.shape[2]; ++i) {
      weight.data[i] = weight_factor * (weight.data[i] / 2 + std::copysign(0.6f, weight.data[i]));
    }
  }
  return model;
}

using Places = std::vector<std::pair<size_t, size_t>>;

inline Places free_units(const Model& model) {
  Places places;
  for (size_t l = 0; l < model.layers.size(); ++l) {
    for (int64_t i = 0; i < model.layers[l].units; ++i) {
      if (!model.layers[l].clamp.value_or(0, 0, i)) places.emplace_back(l, i);
    }
  }
  return places;
}

// The integral of exp(-E) over each cell.
inline std::vector<double> masses(const Model& model, size_t real_parity, double beta = 1) {
  const oracle::Row law(model, 0, beta);
  const Places places = free_units(model);
  std::vector<double> masses(size_t(1) << places.size());
  oracle::State state = oracle::start_of(model, 0);
  for (size_t cell = 0; cell < masses.size(); ++cell) {
    for (size_t p = 0; p < places.size(); ++p)
      state[places[p].first][places[p].second] = cell >> p & 1;
    const auto is_integrated = [](const oracle::Unit& unit) {
      return unit.kind.is_real() && !unit.held;
    };
    masses[cell] = std::exp(law.log_marginal(state, real_parity, is_integrated).value);
    for (const auto& [l, i] : places) {
      const oracle::Unit& unit = law.units[l][i];
      if (!unit.kind.is_real()) continue;
      const double below = unit.share_below(kCut, law.input(state, l, i).value);
      masses[cell] *= state[l][i] ? 1 - below : below;
    }
  }
  return masses;
}

inline double total(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

// Chernoff's bound on the p-value of the G-test, for any number of draws: with d + 1 cells,
// P(n KL >= t) <= exp(-t) (e t / d)^d for t > d.
inline double p_value(const std::vector<double>& counts, const std::vector<double>& masses) {
  const double scale = total(counts) / total(masses), d = counts.size() - 1;
  double t = 0;
  for (size_t cell = 0; cell < counts.size(); ++cell) {
    if (counts[cell]) t += counts[cell] * std::log(counts[cell] / (scale * masses[cell]));
  }
  return t <= d ? 1 : std::exp(d - t + d * std::log(t / d));
}

inline void chains_follow_the_exact_distribution(Report& report, const cpu::Runtime& runtime) {
  for (const auto& [recipe, parity] : tiny_models()) {
    report.subject = recipe.name();
    const Model model = make_tiny(recipe);
    const Result result = call(Op::kGibbs, model, runtime, {7, 0}, std::vector<float>(13));
    const Places places = free_units(model);
    std::vector<double> counts(size_t(1) << places.size());
    for (int64_t row = 0; row < kChains; ++row) {
      size_t cell = 0;
      for (size_t p = 0; p < places.size(); ++p) {
        const auto [l, i] = places[p];
        cell |= size_t(result.layers[l][row * model.layers[l].units + i] > kCut) << p;
      }
      ++counts[cell];
    }
    const double right = p_value(counts, masses(model, parity));
    const double wrong = p_value(counts, masses(make_tiny(recipe, 1 + kWeightError), parity));
    report.expect(right > kFalseAlarm, "the true model is rejected, p = %g", right);
    report.expect(wrong < kFalseAlarm, "weights that are too large are accepted, p = %g", wrong);
  }
}

inline void mean_weight_is_the_ratio_of_exact_z(Report& report, const cpu::Runtime& runtime) {
  constexpr double kErrors = 4.9;  // kFalseAlarm, two-sided, for a normal mean
  for (const auto& [recipe, parity] : tiny_models()) {
    report.subject = recipe.name();
    const Model model = make_tiny(recipe);
    std::vector<float> betas;
    for (int step = 0; step <= 12; ++step) betas.push_back(step / 12.0f);
    double sum = 0, squares = 0;
    for (const double log_weight : call(Op::kAnneal, model, runtime, {8, 0}, betas).log_weights) {
      sum += std::exp(log_weight);
      squares += std::exp(2 * log_weight);
    }
    const double mean = sum / kChains,
                 error = std::sqrt((squares / kChains - mean * mean) / kChains);
    const double ratio = total(masses(model, parity)) / total(masses(model, parity, 0));
    report.expect(std::abs(mean - ratio) < kErrors * error, "%g +- %g, not %g", mean, error, ratio);
    report.expect(kErrors * error < kPartitionError * ratio, "%g +- %g is too vague", mean, error);
  }
}

}  // namespace check
