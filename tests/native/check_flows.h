// The kernels of a flow against double precision, and on any number of threads.
#pragma once

#include "check_runtime.h"
#include "cpu/gated.h"
#include "cpu/masked.h"
#include "oracle.h"

namespace check {

using Floats = std::vector<float>;
using Degrees = std::vector<int64_t>;

constexpr Layout kMatrixLayouts[] = {Layout::kDense, Layout::kTransposed, Layout::kGapped};

struct Table {
  Array<float> array;
  cpu::Matrix matrix;

  Table(int64_t rows, int64_t columns, Layout layout, Random& random, double low, double high)
      : array({1, rows, columns}, layout, [&] { return random.uniform(low, high); }),
        matrix{array.data.get(), array.strides[1], array.strides[2]} {}

  double operator()(int64_t row, int64_t column) const { return matrix(row, column); }
};

// Returns what run(runtime) gives on one thread, which more threads must repeat bit for bit.
inline Floats on_any_threads(Report& report, const cpu::Runtime& runtime,
                             const std::function<Floats(const cpu::Runtime&)>& run) {
  const Floats serial = run(runtime);
  for (const int threads : {2, 5}) {
    report.expect(same_bits(serial, run(with_threads(runtime, threads))),
                  "%d threads change the result", threads);
  }
  return serial;
}

// Within eight float32 roundings of the terms' magnitudes.
inline void expect_sum(Report& report, const char* name, float found, oracle::Sum wanted) {
  report.expect(std::abs(found - wanted.value) <= 0x1p-21 * wanted.size, "%s is %.8g, not %.8g",
                name, found, wanted.value);
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline double activated(int activation, double x) {
  if (activation == 1) return std::max(x, 0.0);
  if (activation == 2) return std::tanh(x);
  if (activation == 3) return sigmoid(x);
  return activation == 4 && x < 0 ? std::expm1(x) : x;
}

inline double slope_at(int activation, double y) {
  const double slopes[] = {1, double(y > 0), 1 - y * y, y * (1 - y), std::min(y, 0.0) + 1};
  return slopes[activation];
}

// Ascending from -1 to `top`, or at random in that range.
inline Degrees degrees_of(int64_t count, int top, bool sorted, Random& random) {
  Degrees degrees(count);
  for (int64_t i = 0; i < count; ++i) {
    degrees[i] = (sorted ? i * (top + 2) / count : random.below(top + 2)) - 1;
  }
  return degrees;
}

// The weights that the mask hides are NaN.
inline Table masked_weight(const Degrees& in, const Degrees& out, bool strict, Layout layout,
                           Random& random) {
  const double size = 2 / std::sqrt(in.size() + 1.0);
  Table weight(out.size(), in.size(), layout, random, -size, size);
  for (size_t o = 0; o < out.size(); ++o) {
    for (size_t i = 0; i < in.size(); ++i) {
      if (out[o] < in[i] + strict) weight.array.at(o, i) = NAN;
    }
  }
  return weight;
}

inline void masked_layers_match_the_oracle(Report& report, const cpu::Runtime& runtime) {
  const int64_t sizes[][3] = {{13, 130, 135}, {7, 70, 66},    {259, 17, 9}, {5, 9, 263},
                              {1, 64, 64},    {9, 65, 129},   {0, 5, 3},    {3, 0, 70},
                              {3, 70, 0},     {11, 1100, 13}, {3, 150, 70}, {2, 3, 5},
                              {8, 19, 1100}};
  parallel_calls = 0;
  for (int n = 0; n < int(std::size(sizes)); ++n) {
    report.subject = "layer " + std::to_string(n);
    Random random(n);
    const int64_t rows = sizes[n][0], inputs = sizes[n][1], outputs = sizes[n][2];
    const Layout layout = kMatrixLayouts[n % 3];
    const int activation = (n + 1) % 5;
    Degrees in = degrees_of(inputs, 40, n % 4 != 1, random);
    Degrees out = degrees_of(outputs, 40, n % 4 != 1, random);
    for (Degrees* degrees : {&in, &out}) {
      for (int64_t& degree : *degrees) degree *= n < 4 ? 1 : int64_t(1) << 50;
    }
    const Table x(rows, inputs, layout, random, -1, 1), grad(rows, outputs, layout, random, -1, 1);
    const Table bias(1, outputs, layout, random, -1, 1);
    const Table weight = masked_weight(in, out, n % 2, layout, random);
    const cpu::MaskedLayer layer = {rows,       inputs,        outputs,
                                    x.matrix,   weight.matrix, in.data(),
                                    out.data(), bool(n % 2),   cpu::Activation(activation)};
    const Floats y = on_any_threads(report, runtime, [&](const cpu::Runtime& own) {
      Floats result(rows * outputs, NAN);
      cpu::masked_linear(layer, bias.matrix, result.data(), own);
      return result;
    });
    const Floats gradients = on_any_threads(report, runtime, [&](const cpu::Runtime& own) {
      Floats of_x(rows * inputs, NAN), of_weight(outputs * inputs, NAN), of_bias(outputs, NAN);
      cpu::masked_linear_gradients(layer, {y.data(), outputs, 1}, grad.matrix,
                                   {of_x.data(), of_weight.data(), of_bias.data()}, own);
      for (const Floats* more : {&of_weight, &of_bias}) {
        for (const float value : *more) of_x.push_back(value);
      }
      return of_x;
    });

    std::vector<oracle::Sum> wanted(gradients.size());
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t o = 0; o < outputs; ++o) {
        const double slope = slope_at(activation, y[r * outputs + o]);
        const auto add = [&](int64_t at, double factor) {
          wanted[at].value += grad(r, o) * slope * factor;
          wanted[at].size += std::abs(grad(r, o) * factor);
        };
        oracle::Sum sum = {bias(0, o), 1};
        for (int64_t i = 0; i < inputs; ++i) {
          if (std::isnan(weight(o, i))) continue;
          sum.add(x(r, i) * weight(o, i));
          add(r * inputs + i, weight(o, i));
          add((rows + o) * inputs + i, x(r, i));
        }
        add((rows + outputs) * inputs + o, 1);
        expect_sum(report, "y", y[r * outputs + o], {activated(activation, sum.value), sum.size});
      }
    }
    for (size_t i = 0; i < wanted.size(); ++i)
      expect_sum(report, "a gradient", gradients[i], wanted[i]);
  }
  report.expect(parallel_calls > 0, "no thread was used");
}

inline void gated_steps_match_the_oracle(Report& report, const cpu::Runtime& runtime) {
  const int64_t sizes[][2] = {{35, 130}, {2, 64}, {17, 128}, {1, 9}, {3, 0}, {0, 3}};
  parallel_calls = 0;
  for (int n = 0; n < 12; ++n) {
    report.subject = "step " + std::to_string(n);
    Random random(n);
    const int64_t rows = sizes[n / 2][0], columns = sizes[n / 2][1], size = rows * columns;
    const Layout layout = kMatrixLayouts[n % 3];
    const Table x(rows, columns, layout, random, -1, 1),
        shift(rows, columns, layout, random, -1, 1);
    const Table logit(rows, columns, layout, random, -60, 60);
    const Table grad(rows, columns, layout, random, -1, 1), of_sum(1, rows, layout, random, -1, 1);
    const cpu::GatedStep step = {rows, columns, x.matrix, shift.matrix, logit.matrix, bool(n % 2)};
    const Floats found = on_any_threads(report, runtime, [&](const cpu::Runtime& own) {
      Floats all(4 * size + rows, NAN);
      float* y = all.data() + rows;
      cpu::gated_affine(step, y, all.data(), own);
      cpu::gated_affine_gradients(
          step, {grad.matrix, of_sum.matrix, y + size, y + 2 * size, y + 3 * size}, own);
      return all;
    });
    for (int64_t r = 0; r < rows; ++r) {
      oracle::Sum log_det;
      for (int64_t d = 0; d < columns; ++d) {
        // In either direction y = a x + b shift, and `turn` is the slope of a in the logit.
        const double odds = std::exp(-logit(r, d)), open = 1 / (1 + odds), shut = odds * open;
        const double a = step.inverse ? 1 + odds : open, b = step.inverse ? -odds : shut;
        const double turn = grad(r, d) * (step.inverse ? -odds : open * shut);
        const double sign = step.inverse ? -1 : 1;
        const double terms[4][3] = {
            {a * x(r, d), b * shift(r, d)},
            {a * grad(r, d)},
            {b * grad(r, d)},
            {turn * x(r, d), -turn * shift(r, d), sign * shut * of_sum(0, r)}};
        for (int k = 0; k < 4; ++k) {
          oracle::Sum sum;
          for (const double term : terms[k]) sum.add(term);
          expect_sum(report, k ? "a gradient" : "y", found[rows + k * size + r * columns + d], sum);
        }
        log_det.add(-sign * std::log1p(odds));
      }
      expect_sum(report, "log_det", found[r], log_det);
    }
  }
  report.expect(parallel_calls > 0, "no thread was used");
}

// One pass of the network over the result must give it back.
inline void inverses_are_fixed_points(Report& report, const cpu::Runtime& runtime) {
  // The rows, the columns, and the hidden layers.
  const Degrees shapes[] = {{35, 23, 50, 41}, {17, 9, 30, 5, 11}, {1, 40, 7}, {16, 5},
                            {2, 1, 3},        {3, 4, 6, 0, 5},    {0, 3, 2}};
  parallel_calls = 0;
  for (int n = 0; n < 7; ++n) {
    report.subject = "network " + std::to_string(n);
    Random random(n);
    const int64_t rows = shapes[n][0], columns = shapes[n][1];
    const size_t depth = shapes[n].size() - 1;
    const Layout layout = kMatrixLayouts[n % 3];
    const int activation = (n + 1) % 5;
    std::vector<Degrees> degrees(depth + 1);
    for (int64_t d = 0; d < columns; ++d) degrees[0].push_back(d);
    for (int64_t u = 0; u < 2 * columns; ++u) degrees[depth].push_back(u / 2);
    std::vector<Table> tables;
    std::vector<cpu::MadeLayer> layers;
    for (size_t l = 1; l <= depth; ++l) {
      if (l < depth) degrees[l] = degrees_of(shapes[n][l + 1], int(columns), n % 2 == 0, random);
      const int64_t units = degrees[l].size();
      tables.push_back(masked_weight(degrees[l - 1], degrees[l], l == depth, layout, random));
      tables.push_back(Table(1, units, layout, random, -1, 1));
      layers.push_back({units, tables[2 * l - 2].matrix, tables.back().matrix, degrees[l].data()});
    }
    const Table y(rows, columns, layout, random, -1, 1);
    const Floats x = on_any_threads(report, runtime, [&](const cpu::Runtime& own) {
      Floats result(rows * columns, NAN);
      cpu::made_inverse(y.matrix, {}, rows, columns, layers, cpu::Activation(activation),
                        result.data(), own);
      return result;
    });
    for (int64_t r = 0; r < rows; ++r) {
      std::vector<double> below(x.begin() + r * columns, x.begin() + (r + 1) * columns);
      for (const cpu::MadeLayer& layer : layers) {
        std::vector<double> own(layer.units);
        for (int64_t u = 0; u < layer.units; ++u) {
          double sum = layer.bias(0, u);
          for (size_t k = 0; k < below.size(); ++k) {
            if (!std::isnan(layer.weight(u, k))) sum += layer.weight(u, k) * below[k];
          }
          own[u] = activated(&layer == &layers.back() ? 0 : activation, sum);
        }
        below.swap(own);
      }
      for (int64_t d = 0; d < columns; ++d) {
        // Each layer's terms add up to a few in magnitude.
        const double wanted = below[2 * d] + sigmoid(below[2 * d + 1]) * (y(r, d) - below[2 * d]);
        expect_sum(report, "x", x[r * columns + d], {wanted, 4.0 * depth});
      }
    }
  }
  report.expect(parallel_calls > 0, "no thread was used");
}

}  // namespace check
