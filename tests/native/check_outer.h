// Sums of sparse outer products against double precision.
#pragma once

#include "check_flows.h"
#include "cpu/outer.h"

namespace check {

inline void outer_products_match_the_oracle(Report& report, const cpu::Runtime& runtime) {
  const int64_t shapes[][3] = {{5, 1, 1}, {7, 65, 17}, {64, 64, 64}, {300, 130, 67}, {513, 9, 130}};
  Random random(3);
  int turn = 0;
  for (const auto& shape : shapes) {
    const int64_t rows = shape[0], lower = shape[1], upper = shape[2];
    report.subject = std::to_string(rows) + " rows";
    const Table left(rows, lower, kMatrixLayouts[turn++ % 3], random, 0, 0);
    const Table right(rows, upper, kMatrixLayouts[turn % 3], random, -1, 1);
    const Table factors(rows, 1, Layout::kGapped, random, -1, 1);
    for (int64_t i = 0; i < rows * lower; ++i) {
      left.array.at(i / lower, i % lower) = i == 0 || (lower > 1 && random.chance(0.2));
    }
    const auto run = [&](const cpu::Runtime& own) {
      Floats out(lower * upper, NAN);
      const cpu::OuterProducts terms = {rows,        lower,        upper,
                                        left.matrix, right.matrix, factors.matrix};
      return cpu::sum_outer_products(terms, out.data(), own) ? out : Floats();
    };
    const Floats found = on_any_threads(report, runtime, run);
    report.expect(!found.empty(), "sparse bits are declined");
    for (size_t at = 0; at < found.size(); ++at) {
      oracle::Sum wanted = {};
      for (int64_t r = 0; r < rows; ++r) {
        const double term = factors(r, 0) * left(r, at / upper) * right(r, at % upper);
        wanted.value += term, wanted.size += std::abs(term);
      }
      expect_sum(report, "a sum", found[at], wanted);
    }
    for (const float value : {0.5f, NAN}) {
      left.array.at(rows - 1, lower - 1) = value;
      report.expect(run(runtime).empty(), "%g is taken for a bit", value);
    }
  }
}

inline void contrasts_match_the_oracle(Report& report, const cpu::Runtime& runtime) {
  const int64_t shapes[][4] = {
      {1, 1, 7, 1}, {3, 8, 331, 203}, {65, 3, 65, 17}, {128, 130, 200, 130}, {1100, 2, 71, 66}};
  Random random(4);
  int turn = 0;
  for (const auto& shape : shapes) {
    const int64_t given = shape[0], rows = given + shape[1], visibles = shape[2],
                  hiddens = shape[3];
    report.subject = std::to_string(rows) + " rows";
    const auto table = [&](int64_t height, int64_t width, double size) {
      return Table(height, width, kMatrixLayouts[turn++ % 3], random, -size, size);
    };
    const Table x = table(rows, visibles, 0), weight = table(visibles, hiddens, 0.3);
    const Table lower = table(1, visibles, 1), upper = table(1, hiddens, 1),
                shares = table(1, rows, 1);
    for (int64_t i = 0; i < rows * visibles; ++i)
      x.array.at(i / visibles, i % visibles) = i % 6 == 0 && random.chance(0.9);
    const int64_t weights = visibles * hiddens;
    const Floats found = on_any_threads(report, runtime, [&](const cpu::Runtime& own) {
      Floats out(rows + weights + visibles + hiddens, NAN);
      float* at = out.data() + rows;
      const cpu::Contrast job = {
          visibles,     hiddens,      weight.matrix,
          lower.matrix, upper.matrix, {{x.matrix, given}, {x.matrix.from(given, 0), rows - given}},
          shares.matrix};
      report.expect(
          cpu::contrast(job, {out.data(), at, at + weights, at + weights + visibles}, own),
          "it declines");
      return out;
    });
    std::vector<oracle::Sum> wanted(found.size());
    const auto add = [&](int64_t at, double term, double size) {
      wanted[at].value += term, wanted[at].size += std::abs(size);
    };
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t i = 0; i < visibles; ++i) {
        add(r, -x(r, i) * lower(0, i), x(r, i));
        add(rows + weights + i, -shares(0, r) * x(r, i), shares(0, r));
      }
      for (int64_t j = 0; j < hiddens; ++j) {
        double logit = upper(0, j);
        for (int64_t i = 0; i < visibles; ++i) logit += x(r, i) * weight(i, j);
        const double term = -shares(0, r) * sigmoid(logit);
        add(r, -std::log1p(std::exp(logit)), 1 + std::abs(logit));
        add(rows + weights + visibles + j, term, shares(0, r));
        for (int64_t i = 0; i < visibles; ++i)
          add(rows + i * hiddens + j, x(r, i) * term, x(r, i) * shares(0, r));
      }
    }
    for (size_t at = 0; at < found.size(); ++at)
      expect_sum(report, "a result", found[at], wanted[at]);
  }
}

// Against the contrast's gradients, for a few rows and for many.
inline void descent_follows_the_contrast(Report& report, const cpu::Runtime& runtime) {
  constexpr int64_t visibles = 131, hiddens = 197, weights = visibles * hiddens;
  for (const int64_t rows : {7, 47, 70}) {
    report.subject = std::to_string(rows) + " rows";
    Floats start(weights + visibles + hiddens), bits(rows * visibles),
        shares(rows, -1.0f / (rows - 3));
    for (size_t i = 0; i < start.size(); ++i) start[i] = 0.3f * std::sin(float(i));
    for (size_t i = 0; i < bits.size(); ++i) bits[i] = i * i % 11 == 3;
    std::fill_n(shares.begin(), 3, 1.0f / 3);
    const auto job = [&](const float* at) {
      const cpu::Matrix x = {bits.data(), visibles, 1};
      return cpu::Contrast{visibles,
                           hiddens,
                           {at, hiddens, 1},
                           {at + weights, 0, 1},
                           {at + weights + visibles, 0, 1},
                           {{x, 3}, {x.from(3, 0), rows - 3}},
                           {shares.data(), 0, 1}};
    };
    Floats energies(rows), slopes(start.size());
    float* to = slopes.data();
    cpu::contrast(job(start.data()), {energies.data(), to, to + weights, to + weights + visibles},
                  runtime);
    const Floats moved = on_any_threads(report, runtime, [&](const cpu::Runtime& own) {
      Floats parameters = start;
      report.expect(cpu::descend(job(parameters.data()), 0.5f, own), "it declines");
      return parameters;
    });
    for (size_t i = 0; i < start.size(); ++i) {
      report.expect(std::abs(moved[i] - start[i] + 0.5f * slopes[i]) < 2e-6f, "a parameter is off");
    }
  }
}

}  // namespace check
