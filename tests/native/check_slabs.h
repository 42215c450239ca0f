// Spike-and-slab sweeps against double precision, and on any number of threads.
#pragma once

#include <utility>

#include "check_flows.h"
#include "cpu/slabs.h"

namespace check {

// A model whose rows have their own spike biases. Unless it anneals, they have betas and clamps.
struct SlabCase {
  int64_t rows, visibles, hiddens;
  bool modulated, anneals;
  Layout layout;
  Random random{uint64_t(rows)};
  double size = 1 / std::sqrt(double(visibles + hiddens));
  Table start{rows, visibles, layout, random, -2, 2}, bias{rows, hiddens, layout, random, -2, 1};
  Table weight{visibles, hiddens, layout, random, -size, size};
  Table modulation{visibles, hiddens, layout, random, 0, 1.0 / double(visibles)};
  Table precision{1, visibles, layout, random, 1, 2}, mean{1, hiddens, layout, random, -1, 1};
  Table beta{rows, 1, layout, random, 0, 1};
  Array<uint8_t> clamp{{1, rows, visibles}, layout, [this] { return random.chance(0.3); }};

  static constexpr Key kKey = {7, 0xFFFFFFFF};
  static constexpr float kBetas[] = {0.25f, 0.5f, 1.0f};

  // The visibles, the spikes, the slabs and the log-weights, end to end.
  Floats run(int64_t steps, const cpu::Runtime& runtime) const {
    cpu::Batch batch({1, rows});
    const auto bind = [&](const auto& array) {
      return batch.operand(array.data.get(), array.shape, array.strides, array.shape[2]);
    };
    Floats all(rows * (visibles + 2 * hiddens), NAN);
    cpu::SlabModel model = {};
    model.rows = rows;
    model.visible.units = visibles;
    model.spike.units = model.slab.units = hiddens;
    model.visible.state = bind(start.array);
    model.spike.parameters[0] = bind(bias.array);
    model.slab.parameters[0] = bind(mean.array);
    model.precision = bind(precision.array);
    model.weight = weight.matrix;
    if (modulated) model.modulation = modulation.matrix;
    if (!anneals) model.beta = bind(beta.array), model.visible.clamp = bind(clamp);
    model.visible.out = all.data();
    model.spike.out = model.visible.out + rows * visibles;
    model.slab.out = model.spike.out + rows * hiddens;
    std::vector<double> log_weights(rows, anneals ? NAN : 0);
    cpu::spike_slab_sweeps(model, kKey, steps, anneals ? kBetas : nullptr,
                           anneals ? log_weights.data() : nullptr, runtime);
    for (const double value : log_weights) all.push_back(float(value));
    return all;
  }

  // Each draw must follow from those that the engine made before it.
  void check(Report& report, int step, const Floats& before, const Floats& after) const {
    for (int64_t r = 0; r < rows; ++r) {
      const auto given = [&](int64_t i) { return step ? before[r * visibles + i] : start(r, i); };
      const auto noise = [&](int layer, int64_t unit) {
        return oracle::Noise(kKey.seed, kKey.offset, step, layer, r, unit);
      };
      const double b = anneals ? kBetas[step + 1] : beta(r, 0);
      const float *spikes = &after[rows * visibles + r * hiddens], *slabs = spikes + rows * hiddens;
      oracle::Sum log_weight;
      if (step) log_weight.add(before[before.size() - rows + r]);
      for (int64_t j = 0; j < hiddens; ++j) {
        oracle::Sum linear;
        double quadratic = 0;
        for (int64_t i = 0; i < visibles; ++i) {
          linear.add(given(i) * weight(i, j));
          if (modulated) quadratic += given(i) * given(i) * modulation(i, j);
        }
        const auto logit = [&](double at) {
          const double field = at * linear.value;
          return bias(r, j) + field * (field / 2 + mean(0, j)) - at * quadratic / 2;
        };
        const double margin = sigmoid(logit(b)) - noise(1, j).uniform();
        report.expect(spikes[j] == (margin > 0) || std::abs(margin) < 1e-5, "a spike is wrong");
        // A normal is good to four ulps of the largest radius.
        expect_sum(
            report, "a slab", slabs[j],
            {spikes[j] * (b * linear.value + mean(0, j)) + noise(2, j).normal(), 5 + linear.size});
        if (!anneals) continue;
        log_weight.add(std::log1p(std::exp(logit(b))));
        log_weight.add(-std::log1p(std::exp(logit(kBetas[step]))));
        log_weight.size += 1;
      }
      expect_sum(report, "a log-weight", after[after.size() - rows + r], log_weight);
      for (int64_t i = 0; i < visibles; ++i) {
        oracle::Sum field;
        double own = precision(0, i);
        for (int64_t j = 0; j < hiddens; ++j) {
          field.add(spikes[j] * slabs[j] * weight(i, j));
          if (modulated) own += b * spikes[j] * modulation(i, j);
        }
        const oracle::Sum drawn = {b * field.value / own + noise(0, i).normal() / std::sqrt(own),
                                   5 + field.size};
        expect_sum(report, "a visible", after[r * visibles + i],
                   !anneals && clamp.at(r, i) ? oracle::Sum{given(i), 0} : drawn);
      }
    }
  }
};

template <class Error>
bool throws(const SlabCase& model, const cpu::Runtime& runtime) {
  try {
    model.run(2, runtime);
  } catch (const Error&) {
    return true;
  }
  return false;
}

inline void slab_sweeps_match_the_oracle(Report& report, const cpu::Runtime& runtime) {
  const int64_t sizes[][3] = {{7, 130, 70}, {5, 65, 129}, {197, 3, 5}, {1, 64, 64},
                              {9, 22, 33},  {4, 1, 1},    {0, 3, 2},   {26, 1030, 1025}};
  parallel_calls = 0;
  for (int n = 0; n < 8; ++n) {
    report.subject = "model " + std::to_string(n);
    const SlabCase model = {sizes[n][0], sizes[n][1], sizes[n][2],
                            n % 4 < 2,   n % 2 == 1,  kMatrixLayouts[n % 3]};
    Floats before;
    for (int step = 0; step < 2; ++step) {
      const Floats after = on_any_threads(
          report, runtime, [&](const cpu::Runtime& own) { return model.run(step + 1, own); });
      model.check(report, step, before, after);
      before = after;
    }
    if (n > 0) continue;
    struct Stop {};
    cpu::Runtime stopping = with_threads(runtime, 2);
    stopping.poll = [] { throw Stop(); };
    report.expect(throws<Stop>(model, stopping), "a poll did not stop it");
    for (const Table* table : {&model.start, &model.bias, &model.weight, &model.modulation,
                               &model.precision, &model.mean, &model.beta}) {
      float& last = table->array.at(table->array.shape[1] - 1, table->array.shape[2] - 1);
      const float kept = std::exchange(last, NAN);
      report.expect(throws<cpu::BadValue>(model, with_threads(runtime, 2)), "NaN went unreported");
      last = kept;
    }
  }
  report.expect(parallel_calls > 0, "no thread was used");
}

}  // namespace check
