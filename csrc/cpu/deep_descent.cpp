#include "cpu/deep_descent.h"

#include <algorithm>
#include <cmath>

namespace fastrbm::cpu {
namespace {

// The most multiply-adds, where starting a loop over a layer costs as much as some more units.
constexpr double kMostProducts = 1 << 16, kLoopCost = 16;

using Values = std::vector<float>;  // [row][unit]

bool is_small(const DeepContrast& job) {
  double products = 0;
  for (size_t l = 1; l < job.layers.size(); ++l)
    products += (job.layers[l - 1].units + kLoopCost) * (job.layers[l].units + kLoopCost);
  return products * (job.rows[0] + job.rows[1]) <= kMostProducts;
}

void add_scaled(float* to, const float* from, float factor, int64_t count) {
  for (int64_t j = 0; j < count; ++j) to[j] += factor * from[j];
}

float dot(const float* a, const float* b, int64_t count) {
  constexpr int kSums = 8;  // enough for the compiler to fill two vectors
  float sums[kSums] = {}, total = 0;
  int64_t j = 0;
  for (; j + kSums <= count; j += kSums) {
    for (int k = 0; k < kSums; ++k) sums[k] += a[j + k] * b[j + k];
  }
  for (; j < count; ++j) total += a[j] * b[j];
  for (const float sum : sums) total += sum;
  return total;
}

// Every layer's rows: the even ones as given, and the odd ones at their means.
std::vector<Values> completed(const DeepContrast& job) {
  const auto& layers = job.layers;
  const int64_t rows = job.rows[0] + job.rows[1];
  std::vector<Values> all;
  for (const DeepLayer& layer : layers) all.emplace_back(rows * layer.units);
  for (size_t l = 0; l < layers.size(); l += 2) {
    float* to = all[l].data();
    for (const int phase : {0, 1}) {
      for (int64_t row = 0; row < job.rows[phase]; ++row) {
        for (int64_t j = 0; j < layers[l].units; ++j) *to++ = layers[l].phases[phase](row, j);
      }
    }
  }
  for (size_t l = 1; l < layers.size(); l += 2) {
    const DeepLayer &below = layers[l - 1], &own = layers[l];
    const int64_t above = own.weight ? layers[l + 1].units : 0;
    for (int64_t row = 0; row < rows; ++row) {
      float* field = &all[l][row * own.units];
      for (int64_t i = 0; i < below.units; ++i)
        add_scaled(field, below.weight + i * own.units, all[l - 1][row * below.units + i],
                   own.units);
      for (int64_t j = 0; j < own.units; ++j) {
        if (above) field[j] += dot(own.weight + j * above, &all[l + 1][row * above], above);
        field[j] = 1 / (1 + std::exp(-(field[j] + own.bias[j])));
      }
    }
  }
  return all;
}

}  // namespace

bool descend_deep(const DeepContrast& job, float rate) {
  if (!is_small(job)) return false;
  const std::vector<Values> all = completed(job);
  const int64_t rows = job.rows[0] + job.rows[1];
  for (size_t l = 0; l < all.size(); ++l) {
    const int64_t units = job.layers[l].units;
    Values slope(units);
    // A parameter takes its whole step at once: the terms are far below its last bit, and cancel.
    const auto move = [&](float* parameter, const auto& factor) {
      std::fill(slope.begin(), slope.end(), 0.0f);
      for (int64_t row = 0; row < rows; ++row)
        add_scaled(slope.data(), &all[l][row * units], job.shares(0, row) * factor(row), units);
      add_scaled(parameter, slope.data(), rate, units);
    };
    move(job.layers[l].bias, [](int64_t) { return 1.0f; });
    for (int64_t i = 0, below = l ? job.layers[l - 1].units : 0; i < below; ++i) {
      move(job.layers[l - 1].weight + i * units,
           [&](int64_t row) { return all[l - 1][row * below + i]; });
    }
  }
  return true;
}

}  // namespace fastrbm::cpu
