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

// The distribution exp(tilt * x - potential(x)).
struct Unit {
  bool gaussian, held;
  double location, variance, scale;

  double potential(double x) const {
    return gaussian ? (x - location) * (x - location) / (2 * variance) : -location * x;
  }
  double mean(double tilt) const {
    return gaussian ? location + variance * tilt : 1 / (1 + std::exp(-location - tilt));
  }
  double log_partition(double tilt) const {
    if (gaussian) {
      return tilt * location + variance * tilt * tilt / 2 + std::log(kTwoPi * variance) / 2;
    }
    return std::max(location + tilt, 0.0) + std::log1p(std::exp(-std::abs(location + tilt)));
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
        const double own = layer.variance.value_or(1, row, i);
        const double base = layer.base_variance.value_or(1, row, i);
        const double variance = l % 2 ? 1 / blend(1 / base, 1 / own) : blend(base, own);
        units[l].push_back({layer.gaussian, layer.clamp.value_or(0, row, i) != 0,
                            blend(layer.base_location.at(row, i), layer.location.at(row, i)),
                            variance,
                            layer.scale.value_or(1, row, i) * (l % 2 ? 1 : own / variance)});
      }
    }
  }

  // What the neighbours add to the coefficient of one unit in -E.
  Sum tilt(const State& state, size_t layer, size_t unit) const {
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
        const Sum input = l % 2 == parity ? tilt(state, l, i) : Sum();
        const bool out = l % 2 == parity && summed(unit);
        const double x = out ? unit.mean(input.value) : state[l][i];
        total.add(out ? unit.log_partition(input.value) : input.value * x - unit.potential(x));
        total.size += 1 + input.size * std::abs(x);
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
