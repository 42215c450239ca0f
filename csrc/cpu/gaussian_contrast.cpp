#include "cpu/gaussian_contrast.h"

#include <cmath>
#include <vector>

namespace fastrbm::cpu {
namespace {

// The most multiply-adds in a product, where a hidden unit's exponential costs as much as many more
// visible units, and starting on a row of weights as some more hidden ones.
constexpr double kMostProducts = 1 << 17, kHiddenCost = 48, kVisibleCost = 16;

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

void add_scaled(float* to, const float* from, float factor, int64_t count) {
  for (int64_t j = 0; j < count; ++j) to[j] += factor * from[j];
}

}  // namespace

bool is_tiny(const Contrast& job) {
  const double products = (job.visibles + kHiddenCost) * (job.hiddens + kVisibleCost) * job.rows();
  return job.is_contiguous() && products <= kMostProducts;
}

void contrast_gaussian(const Contrast& job, Matrix log_variance, const GaussianContrasted& out) {
  const int64_t visibles = job.visibles, hiddens = job.hiddens;
  std::vector<double> precision(visibles), of_mean(visibles), of_variance(visibles);
  std::vector<float> means(hiddens);
  for (int64_t i = 0; i < visibles; ++i) precision[i] = std::exp(-double(log_variance(0, i)));
  std::fill_n(out.weight, visibles * hiddens, 0.0f);
  std::fill_n(out.hidden_bias, hiddens, 0.0f);
  for (int64_t row = 0; row < job.rows(); ++row) {
    const bool is_data = row < job.phases[0].rows;
    const Matrix x = is_data ? job.phases[0].values.from(row, 0)
                             : job.phases[1].values.from(row - job.phases[0].rows, 0);
    const float share = job.shares(0, row);
    double energy = 0;
    std::copy_n(job.hidden_bias.data, hiddens, means.begin());
    for (int64_t i = 0; i < visibles; ++i)
      add_scaled(means.data(), job.weight.from(i, 0).data, x(0, i) * precision[i], hiddens);
    for (float& field : means) {
      const float odds = std::exp(-std::abs(field));
      energy -= std::max(field, 0.0f) + std::log1p(odds);
      field = (field > 0 ? 1 : odds) / (1 + odds);
    }
    add_scaled(out.hidden_bias, means.data(), -share, hiddens);
    for (int64_t i = 0; i < visibles; ++i) {
      const double sent = x(0, i) * precision[i], offset = double(x(0, i)) - job.visible_bias(0, i);
      const double received = dot(job.weight.from(i, 0).data, means.data(), hiddens);
      const double potential = offset * offset * precision[i] / 2;
      energy += potential;
      add_scaled(out.weight + i * hiddens, means.data(), -share * sent, hiddens);
      of_mean[i] -= share * offset * precision[i];
      of_variance[i] += share * (sent * received - potential);
      if (is_data) out.data[row * visibles + i] = share * (offset - received) * precision[i];
    }
    if (is_data) std::copy_n(means.begin(), hiddens, out.means + row * hiddens);
    out.energies[row] = energy;
  }
  std::copy(of_mean.begin(), of_mean.end(), out.visible_bias);
  std::copy(of_variance.begin(), of_variance.end(), out.log_variance);
}

}  // namespace fastrbm::cpu
