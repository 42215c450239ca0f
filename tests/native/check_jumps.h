// The double-precision kernels against libm, and whole jumps on any number of threads.
#pragma once

#include "check_flows.h"
#include "cpu/jumps.h"

namespace check {

inline void double_kernels_are_accurate(Report& report, const cpu::Runtime& runtime) {
  const cpu::Kernels& kernels = *runtime.kernels;
  Random random(5);
  const auto expect = [&](const char* name, double found, double wanted, double size) {
    report.expect(std::abs(found - wanted) <= 1e-14 * size, "%s is %.17g, not %.17g", name, found,
                  wanted);
  };
  for (const auto& [depth, width, reach] :
       {std::tuple{1, 1, 1.0}, {19, 37, 90.0}, {3, 1100, 5.0}}) {
    report.subject = std::to_string(width) + " columns";
    const Table weight(depth, width, Layout::kGapped, random, -reach, reach);
    cpu::AffineMap map(depth, width, -INFINITY);
    map.fill(runtime, 1, weight);
    for (int j = 0; j < width; ++j) map.bias[j] = random.uniform(-1, 1);
    const cpu::DoubleRows left(7, depth), out(7, width);
    for (int i = 0; i < 7 * depth; ++i) left[i / depth][i % depth] = random.uniform(-1, 1);
    map.apply(kernels, left[0], 7, out[0]);
    for (int r = 0; r < 7; ++r) {
      const std::vector<double> x(out[r], out[r] + width);
      long double softplus = 0, odds = 0;
      for (int j = 0; j < width; ++j) {
        double sum = map.bias[j];
        for (int k = 0; k < depth; ++k) sum += left[r][k] * weight(k, j);
        expect("a product", x[j], sum, depth * reach);
        softplus += std::log1p(std::exp(x[j])), odds += std::exp(x[j]);
      }
      const double top = std::log(double(odds));
      expect("a softplus", kernels.sum_softplus(out[r], out.pitch), softplus, width + softplus);
      expect("a log-sum", kernels.log_sum_exp(out[r], out.pitch), top, 1 + std::abs(top));
      kernels.apply_sigmoid(out[r], out.pitch);
      for (int j = 0; j < width; ++j)
        expect("a mean", out[r][j], sigmoid(x[j]), sigmoid(x[j]) + 1e-240);
    }
  }
}

// Every unit is far likelier on than off, but for the last, so every chain and scout ends there.
inline void jumps_find_the_mode(Report& report, const cpu::Runtime& runtime) {
  using fastrbm::Kind;
  constexpr int64_t visibles = 131, hiddens = 67, rows = 53, scouts = 7;
  Random random(6);
  const Table weight(visibles, hiddens, Layout::kTransposed, random, -0.01, 0.01);
  const Table lower(1, visibles, Layout::kGapped, random, 0.5, 1);
  const Table upper(1, hiddens, Layout::kGapped, random, 50, 60);
  const Table x(rows, visibles, Layout::kGapped, random, 0, 1);
  upper.array.at(0, hiddens - 1) = -INFINITY;
  for (const Kind kind : {Kind::kBernoulli, Kind::kGaussian, Kind::kSpin}) {
    const cpu::Restricted model = {kind,         visibles,     hiddens,      weight.matrix,
                                   lower.matrix, lower.matrix, lower.matrix, upper.matrix};
    const Floats found = on_any_threads(report, runtime, [&](const cpu::Runtime& own) {
      Floats hidden(rows * hiddens, NAN);
      std::vector<double> climbed(scouts * hiddens, NAN);
      cpu::jump({model, x.matrix, x.matrix, 5, rows, nullptr, scouts, 2, 70, 0.1f}, {1, 2},
                hidden.data(), climbed.data(), own);
      hidden.insert(hidden.end(), climbed.begin(), climbed.end());
      return hidden;
    });
    for (size_t at = 0; at < found.size(); ++at)
      report.expect(found[at] == ((at + 1) % hiddens != 0), "unit %zu is %g", at, found[at]);
  }
}

}  // namespace check
