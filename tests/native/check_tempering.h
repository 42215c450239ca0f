// Rounds of parallel tempering against the oracle: every draw, and every swap.
#pragma once

#include "check_oracle.h"

namespace check {

// A recipe's model with its rows on rungs, along which only the state varies.
inline Model on_rungs(Recipe recipe) {
  recipe.outer += 2;
  Model model = make_model(recipe);
  for (Layer& layer : model.layers) {
    if (layer.clamp.data) layer.clamp.shape[0] = 1;
    if (layer.scale.data) layer.scale.shape[0] = 1;
    for (int k = 0; k < layer.kind.parameters; ++k)
      layer.parameters[k].shape[0] = layer.base[k].shape[0] = 1;
  }
  return model;
}

// As in follow_sweeps, each round is judged from the state that the engine itself reached.
inline void follow_rounds(Report& report, const Model& model, const cpu::Runtime& runtime,
                          Key key) {
  const long chains = model.inner, pairs = model.rows() - chains;
  Result previous;
  for (size_t step = 0; step < 3; ++step) {
    const Result result = call(Op::kTempered, model, runtime, key, std::vector<float>(step + 2));
    const auto swaps = [&](long lower) -> long {
      if (lower < 0 || lower >= pairs) return 0;
      return result.accepted[lower] - (step ? previous.accepted[lower] : 0);
    };
    // The row that this one exchanged with, or itself.
    const auto other = [&](long row) { return row + chains * (swaps(row) - swaps(row - chains)); };
    const auto log_mass = [&](long row, long at) {
      return oracle::Row(model, row, beta_of(model, at / chains))
          .log_marginal(row_of(model, result, other(row)), 0,
                        [](auto& unit) { return !unit.held; });
    };
    for (long row = 0; row < model.rows(); ++row) {
      const long source = other(row);
      const oracle::State from =
          step ? row_of(model, previous, source) : oracle::start_of(model, source);
      expect_sweep(report, model, key, step, {source, beta_of(model, source / chains), from},
                   {row, beta_of(model, row / chains), row_of(model, result, row)});

      if (row >= pairs || (row / chains + kParity + step) % 2) {
        report.expect(swaps(row) == 0, "step %zu swaps row %ld out of turn", step, row);
        continue;
      }
      oracle::Sum ratio;
      for (const long replica : {row, row + chains}) {
        for (const long at : {row, row + chains}) {
          const oracle::Sum mass = log_mass(replica, at);
          ratio.value += at == replica ? -mass.value : mass.value;
          ratio.size += mass.size;
        }
      }
      const oracle::Noise noise(key.seed, key.offset, step, model.layers.size(), row, 0);
      const double excess = ratio.value - std::log(noise.swap_uniform());
      report.expect(swaps(row) == (excess > 0) || std::abs(excess) <= kRounding * ratio.size,
                    "step %zu makes %ld swaps at row %ld, with %g to spare", step, swaps(row), row,
                    excess);
    }
    previous = result;
  }
}

inline void rounds_match_the_oracle(Report& report, const cpu::Runtime& runtime) {
  std::vector<Recipe> recipes = some_ragged_recipes();
  recipes.push_back({"BB", {3, 2}, 520, 2, kClamped});  // more rungs than a block has rows
  recipes.push_back({"BB", {130, 63}, 1, 1, kStrong});
  cpu::Runtime forced = runtime;
  for (const Recipe& recipe : recipes) {
    forced.method = cpu::Method(recipe.seed / 4 % 3);
    report.subject = recipe.name();
    follow_rounds(report, on_rungs(recipe), forced, {0x0123456789ABCDEF + recipe.seed, 0xFFFFFFFE});
  }
}

}  // namespace check
