// Every op against the oracle, unit by unit, on ragged sizes and awkward layouts.
#pragma once

#include "calls.h"
#include "oracle.h"
#include "report.h"

namespace check {

// The error allowed, relative to the magnitudes summed: eight float32 roundings of each term.
constexpr double kRounding = 8 * 0x1p-24;

// A rectified unit's draw comes from a search, which is good to 5e-7 of its way from the peak.
constexpr double kInversion = 5e-7;

inline oracle::State row_of(const Model& model, const Result& result, int64_t row) {
  oracle::State state;
  for (size_t l = 0; l < model.layers.size(); ++l) {
    const float* first = result.layers[l].data() + row * model.layers[l].units;
    state.emplace_back(first, first + model.layers[l].units);
  }
  return state;
}

// Whether `x` is what the unit draws from this noise, for some input within rounding of the true
// one.
inline bool is_draw(double x, const oracle::Unit& unit, oracle::Sum input, oracle::Noise noise) {
  const double margin = kRounding * (8 + input.size);
  if (unit.is_gaussian()) {
    const double wanted = unit.mean(input.value) + std::sqrt(unit.variance()) * noise.normal();
    return std::abs(x - wanted) <= margin * unit.variance();
  }
  if (unit.kind.sides) {
    // The draw inverts the distribution function, which falls as the input rises.
    const double way = std::abs(x - unit.peak_beside(x, input.value));
    const double slack =
        kInversion * way + kRounding * (std::abs(x) + 1 / (1 + std::abs(input.value)));
    return unit.share_below(x - slack, input.value + margin) <= noise.real_uniform() &&
           noise.real_uniform() <= unit.share_below(x + slack, input.value - margin);
  }
  if (x == 1) return noise.uniform() <= unit.mean(input.value + margin);
  return x == 0 && noise.uniform() >= unit.mean(input.value - margin);
}

// A chain at one end of a sweep.
struct Station {
  long row;
  double beta;
  const oracle::State& state;
};

// The odd layers are drawn where the chain was, and the even ones where it has arrived.
inline void expect_sweep(Report& report, const Model& model, Key key, size_t step, Station from,
                         Station to) {
  for (const size_t parity : {1, 0}) {
    const Station& at = parity ? from : to;
    const oracle::Row law(model, at.row, at.beta);
    for (size_t l = parity; l < to.state.size(); l += 2) {
      for (size_t i = 0; i < to.state[l].size(); ++i) {
        const oracle::Unit& unit = law.units[l][i];
        const double x = to.state[l][i];
        report.expect(unit.held ? x == from.state[l][i]
                                : is_draw(x, unit, law.input(at.state, l, i),
                                          {key.seed, key.offset, step, l, at.row, int64_t(i)}),
                      "step %zu, layer %zu, row %ld, unit %zu cannot be %.8g", step, l, to.row, i,
                      x);
      }
    }
  }
}

// Each half-sweep is judged from the state that the engine itself reached, so a unit that rounding
// flipped does not spoil the rest. Calls of 1, 2 and 3 steps expose the states inside the longest.
inline void follow_sweeps(Report& report, Op op, const Model& model, const cpu::Runtime& runtime,
                          Key key, const std::vector<float>& betas) {
  Result previous;
  for (size_t step = 0; step + 1 < betas.size(); ++step) {
    const Result result = call(op, model, runtime, key, {betas.data(), betas.data() + step + 2});
    for (long row = 0; row < model.rows(); ++row) {
      const oracle::State from = step ? row_of(model, previous, row) : oracle::start_of(model, row);
      const oracle::State to = row_of(model, result, row);
      expect_sweep(report, model, key, step, {row, betas[step], from}, {row, betas[step + 1], to});
      if (op != Op::kAnneal) continue;
      const oracle::Row before(model, row, betas[step]), after(model, row, betas[step + 1]);
      const auto is_free = [](const oracle::Unit& unit) { return !unit.held; };
      const oracle::Sum old = before.log_marginal(to, 0, is_free);
      const oracle::Sum now = after.log_marginal(to, 0, is_free);
      const double change = result.log_weights[row] - (step ? previous.log_weights[row] : 0);
      report.expect(std::abs(change - (now.value - old.value)) <= kRounding * (old.size + now.size),
                    "step %zu changes the log-weight of row %ld by %.8g, not %.8g", step, row,
                    change, now.value - old.value);
    }
    previous = result;
  }
}

inline void sweeps_match_the_oracle(Report& report, const cpu::Runtime& runtime) {
  cpu::Runtime forced = runtime;
  int turn = 0;
  for (const Recipe& recipe : ragged_recipes()) {
    const Model model = make_model(recipe);
    const Key key = {0x0123456789ABCDEF + recipe.seed, 0xFFFFFFFE};
    // The stacks repeat every nine recipes, so counting in fours gives each stack each method.
    forced.method = cpu::Method(turn++ / 4 % 3);
    report.subject = "gibbs on " + recipe.name();
    follow_sweeps(report, Op::kGibbs, model, forced, key, {1, 1, 1, 1});
    report.subject = "anneal on " + recipe.name();
    follow_sweeps(report, Op::kAnneal, model, forced, key, {0.3f, 1, 0.6f, 0});
  }
}

inline void energies_match_the_oracle(Report& report, const cpu::Runtime& runtime) {
  for (const Recipe& recipe : ragged_recipes()) {
    const Model model = make_model(recipe);
    for (const Op op : ops_for(model)) {
      if (op != Op::kEnergy && op != Op::kFreeEnergy) continue;
      report.subject = name_of(op) + (" on " + recipe.name());
      const bool summed = op == Op::kFreeEnergy;
      const Result result = call(op, model, runtime);
      for (long row = 0; row < model.rows(); ++row) {
        const oracle::Row law(model, row);
        const oracle::State state = oracle::start_of(model, row);
        const oracle::Sum wanted = law.log_marginal(state, 1, [&](auto&) { return summed; });
        report.expect(std::abs(result.energies[row] + wanted.value) <= kRounding * wanted.size,
                      "row %ld has %.8g, not %.8g", row, result.energies[row], -wanted.value);
        for (size_t i = 0; summed && i < state[1].size(); ++i) {
          const oracle::Sum input = law.input(state, 1, i);
          const double mean = result.layers[1][row * state[1].size() + i];
          const double exact = law.units[1][i].mean(input.value);
          report.expect(std::abs(mean - exact) <= kRounding * (1 + input.size),
                        "row %ld, unit %zu has mean %.8g, not %.8g", row, i, mean, exact);
        }
      }
    }
  }
}

}  // namespace check
