// Sweeps of mean field against the oracle, unit by unit.
#pragma once

#include "check_oracle.h"

namespace check {

inline void follow_means(Report& report, const Model& model, const cpu::Runtime& runtime) {
  Result previous;
  for (size_t step = 0; step < 3; ++step) {
    const Result result = call(Op::kMeanField, model, runtime, {}, std::vector<float>(step + 2));
    for (long row = 0; row < model.rows(); ++row) {
      const oracle::Row law(model, row);
      const oracle::State from = step ? row_of(model, previous, row) : oracle::start_of(model, row);
      const oracle::State to = row_of(model, result, row);
      for (size_t l = 0; l < to.size(); ++l) {
        for (size_t i = 0; i < to[l].size(); ++i) {
          const oracle::Unit& unit = law.units[l][i];
          const oracle::Sum input = law.input(l % 2 ? from : to, l, i);
          const double wanted = unit.held ? from[l][i] : unit.mean(input.value);
          report.expect(std::abs(to[l][i] - wanted) <= !unit.held * kRounding * (1 + input.size),
                        "step %zu, layer %zu, row %ld, unit %zu has %.8g, not %.8g", step, l, row,
                        i, to[l][i], wanted);
        }
      }
    }
    previous = result;
  }
}

inline void means_match_the_oracle(Report& report, const cpu::Runtime& runtime) {
  for (const Recipe& recipe : some_ragged_recipes()) {
    report.subject = recipe.name();
    follow_means(report, make_model(recipe), runtime);
  }
  // Layers that relay, and a lone row's tiles in one call.
  for (const Recipe& recipe : {Recipe{"GBB", {257, 330, 260}, 1, 2, kScaled | kClamped},
                               Recipe{"BBB", {130, 17, 192}, 1, 1}}) {
    report.subject = recipe.name();
    follow_means(report, make_model(recipe), runtime);
  }
  // How many leading units of each layer every row holds: whole tiles are summed over only once.
  const int64_t leading[][3] = {{130, 0, 0}, {64, 0, 9}, {129, 70, 0}, {0, 65, 0}, {130, 70, 9}};
  for (int turn = 0; turn < 10; ++turn) {
    const auto& counts = leading[turn % 5];
    // The wider model's few rows read its weights in place.
    const int64_t units = turn < 5 ? 70 : 128, rows = turn < 5 ? 17 : 3;
    const Model model = make_model({"GBB", {130, units, 9}, 1, rows, kScaled | kClamped});
    report.subject = "leading units held:";
    for (size_t l = 0; l < 3; ++l) {
      report.subject += " " + std::to_string(counts[l]);
      for (int64_t i = 0; i < model.rows() * counts[l]; ++i) {
        model.layers[l].clamp.at(i / counts[l], i % counts[l]) = 1;
      }
    }
    follow_means(report, model, runtime);
  }
}

}  // namespace check
