// The model and its random numbers in scalar double precision. It shares no code with the engine.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "model.h"

namespace check::oracle {

constexpr double kTwoPi = 6.283185307179586;

using Counter = std::array<uint32_t, 4>;

inline Counter philox(Counter c, uint64_t seed) {
  for (uint32_t round = 0; round < 10; ++round) {
    const uint32_t key0 = uint32_t(seed) + round * 0x9E3779B9u;
    const uint32_t key1 = uint32_t(seed >> 32) + round * 0xBB67AE85u;
    const uint64_t first = uint64_t(c[0]) * 0xD2511F53u, second = uint64_t(c[2]) * 0xCD9E8D57u;
    c = {uint32_t(second >> 32) ^ c[1] ^ key0, uint32_t(second),
         uint32_t(first >> 32) ^ c[3] ^ key1, uint32_t(first)};
  }
  return c;
}

// One unit's noise, by the layout at the top of csrc/common/philox.h.
class Noise {
 public:
  Noise(uint64_t seed, uint64_t offset, uint64_t step, uint64_t layer, int64_t row, int64_t unit)
      : word_(unit / 16 % 4) {
    const uint64_t position = offset + step + (layer << 48);
    words_ = philox({uint32_t(16 * (unit / 64) + unit % 16), uint32_t(row), uint32_t(position),
                     uint32_t(position >> 32)},
                    seed);
  }

  double uniform() const { return ((words_[word_] >> 8) + 0.5) * 0x1p-24; }

  double real_uniform() const { return ((words_[word_] >> 9) + 0.5) * 0x1p-23; }

  double swap_uniform() const { return (words_[word_] + 0.5) * 0x1p-32; }

  // Box and Muller's transform: words 0 and 2 give radii, words 1 and 3 angles.
  double normal() const {
    // Rounding to float is part of the stream: near 1 it moves the radius by far more than an ulp.
    const double radial = float(words_[word_ & 2] >> 1 | 1) * 0x1p-31;
    const double angle = (words_[word_ | 1] >> 8) * 0x1p-24 * kTwoPi;
    return std::sqrt(-2 * std::log(radial)) * (word_ % 2 ? std::sin(angle) : std::cos(angle));
  }

 private:
  int word_;
  Counter words_;
};

// A sum, with the sum of its terms' magnitudes, which is what rounding errors scale with.
struct Sum {
  double value = 0, size = 0;

  void add(double term) { value += term, size += std::abs(term); }
};

// The log of a standard normal's mass beyond a cut, over exp(-cut^2 / 2).
inline double log_scaled_tail(double cut) {
  if (cut < 20) return std::log(std::erfc(cut / std::sqrt(2)) / 2) + cut * cut / 2;
  double sum = 0, term = 1;
  for (int k = 0; k < 12; term *= -(2 * k++ + 1) / (cut * cut)) sum += term;
  return std::log(sum / (cut * std::sqrt(kTwoPi)));
}

// The distribution exp(input * x - energy(x)).
struct Unit {
  UnitKind kind;
  bool held;
  double parameters[4], scale;

  bool is_gaussian() const { return kind.letter == 'G'; }
  double location() const { return parameters[0]; }
  double variance() const { return parameters[1]; }

  double energy(double x) const {
    if (is_gaussian()) return (x - location()) * (x - location()) / (2 * variance());
    if (!kind.sides) return -bias(0) * x;
    return x < 0 && kind.sides == 1 ? INFINITY : precision(x < 0) * x * x / 2 - bias(x < 0) * x;
  }
  double mean(double input) const {
    if (is_gaussian()) return location() + variance() * input;
    if (!kind.sides) return 1 / (1 + std::exp(-bias(0) - input));
    // By parts, a side's first moment is its mass times its peak, and a term from its edge at 0.
    const double total = log_partition(input);
    double sum = 0;
    for (int s = 0; s < kind.sides; ++s) {
      const double share = std::exp(log_mass(s, input) - total), edge = std::exp(-total);
      sum += (share * (bias(s) + input) + (s ? -edge : edge)) / precision(s);
    }
    return sum;
  }
  double log_partition(double input) const {
    if (is_gaussian()) {
      return input * location() + variance() * input * input / 2 +
             std::log(kTwoPi * variance()) / 2;
    }
    if (!kind.sides) return log_sum(0, bias(0) + input);
    return log_sum(log_mass(0, input), kind.sides == 2 ? log_mass(1, input) : -INFINITY);
  }

  // The likeliest value of a rectified unit on the same side of 0 as x.
  double peak_beside(double x, double input) const {
    const double peak = (bias(x < 0) + input) / precision(x < 0);
    return (peak < 0) == (x < 0) ? peak : 0;
  }

  // The distribution function of a real unit.
  double share_below(double x, double input) const {
    if (is_gaussian()) return std::erfc((mean(input) - x) / std::sqrt(2 * variance())) / 2;
    if (x < 0 && kind.sides == 1) return 0;
    const double beyond = std::exp(log_mass(x < 0, input, x) - log_partition(input));
    return x < 0 ? beyond : 1 - beyond;
  }

 private:
  // Side 0 is the positive one.
  double bias(int side) const { return parameters[side]; }
  double precision(int side) const { return parameters[kind.sides + side]; }

  static double log_sum(double a, double b) {
    return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
  }

  // The log of a side's mass further from 0 than x.
  double log_mass(int side, double input, double x = 0) const {
    const double root = std::sqrt(precision(side)),
                 slope = precision(side) * x - bias(side) - input;
    return input * x - energy(x) + log_scaled_tail((side ? -slope : slope) / root) +
           std::log(std::sqrt(kTwoPi) / root);
  }
};

using State = std::vector<std::vector<double>>;  // of one row: [layer][unit]

inline State start_of(const Model& model, int64_t row) {
  State state;
  for (const Layer& layer : model.layers) {
    state.emplace_back(layer.units);
    for (int64_t i = 0; i < layer.units; ++i) state.back()[i] = layer.state.at(row, i);
  }
  return state;
}

// The model that one row sees at inverse temperature beta, on the path that ops.anneal describes.
class Row {
 public:
  std::vector<std::vector<Unit>> units;

  Row(const Model& model, int64_t row, double beta = 1)
      : units(model.layers.size()), model_(model), beta_(beta) {
    for (size_t l = 0; l < units.size(); ++l) {
      const Layer& layer = model.layers[l];
      for (int64_t i = 0; i < layer.units; ++i) {
        Unit& unit = units[l].emplace_back();
        unit.kind = layer.kind, unit.held = layer.clamp.value_or(0, row, i) != 0;
        unit.scale = layer.scale.value_or(1, row, i);
        for (int k = 0; k < layer.kind.parameters; ++k)
          unit.parameters[k] = blend(layer.base[k].at(row, i), layer.parameters[k].at(row, i));
        if (!unit.is_gaussian()) continue;
        const double own = layer.parameters[1].at(row, i), base = layer.base[1].at(row, i);
        if (l % 2) {
          unit.parameters[1] = 1 / blend(1 / base, 1 / own);
        } else {
          unit.scale *= own / unit.variance();
        }
      }
    }
  }

  // What the neighbours add to the coefficient of one unit in -E.
  Sum input(const State& state, size_t layer, size_t unit) const {
    Sum sum;
    for (const size_t other : {layer - 1, layer + 1}) {
      if (other >= units.size()) continue;
      const Array<float>& weight = model_.weights[std::min(layer, other)];
      const int64_t step = weight.strides[other < layer ? 1 : 2];
      const float* weights = &weight.data[unit * weight.strides[other < layer ? 2 : 1]];
      const double factor = beta_ * units[layer][unit].scale;
      for (size_t k = 0; k < units[other].size(); ++k) {
        sum.add(factor * weights[k * step] * units[other][k].scale * state[other][k]);
      }
    }
    return sum;
  }

  // The log of the sum of exp(-E) over the units for which summed(unit) holds, in the layers of
  // the given parity.
  template <class Summed>
  Sum log_marginal(const State& state, size_t parity, Summed summed) const {
    Sum total;
    for (size_t l = 0; l < units.size(); ++l) {
      for (size_t i = 0; i < units[l].size(); ++i) {
        const Unit& unit = units[l][i];
        // Every coupling touches exactly one layer of each parity.
        const Sum given = l % 2 == parity ? input(state, l, i) : Sum();
        const bool out = l % 2 == parity && summed(unit);
        const double x = out ? unit.mean(given.value) : state[l][i];
        total.add(out ? unit.log_partition(given.value) : given.value * x - unit.energy(x));
        total.size += 1 + given.size * std::abs(x);
      }
    }
    return total;
  }

 private:
  double blend(double base, double own) const { return base + beta_ * (own - base); }

  const Model& model_;
  double beta_;
};

}  // namespace check::oracle
