#include "cpu/gaussian_descent.h"

#include "cpu/buffer.h"
#include "cpu/dense_contrast.h"

namespace fastrbm::cpu {
namespace {

// With more weights than this, a BLAS is faster even for few rows, as it needs no room for the
// move.
constexpr int64_t kMostWeights = 1 << 20;

// Subtracts `slopes` from a row of weights, and returns their product with the weights before.
float move_row(float* weights, const float* slopes, int64_t count) {
  constexpr int kSums = 16;  // enough for the compiler to fill a few vectors
  float sums[kSums] = {}, total = 0;
  int64_t j = 0;
  for (; j + kSums <= count; j += kSums) {
    for (int k = 0; k < kSums; ++k) sums[k] += weights[j + k] * slopes[j + k];
  }
  for (; j < count; ++j) total += weights[j] * slopes[j];
  for (j = 0; j < count; ++j) weights[j] -= slopes[j];
  for (const float sum : sums) total += sum;
  return total;
}

// The sums over the rows, times their shares, of some units' offsets from the mean and of the
// squares of those.
struct Moments {
  double first[kTile] = {}, second[kTile] = {};

  Moments(const Contrast& job, int64_t from, int width) {
    const float* mean = job.visible_bias.data + from;
    int64_t at = 0;
    for (const Batched& phase : job.phases) {
      for (int64_t row = 0; row < phase.rows; ++row) {
        const float* x = phase.values.from(row, from).data;
        const double share = job.shares(0, at++);
        for (int i = 0; i < width; ++i) {
          const double offset = x[i] - mean[i];
          first[i] += share * offset, second[i] += share * offset * offset;
        }
      }
    }
  }
};

}  // namespace

bool descend_gaussian(Contrast job, float* log_variance, float rate, const Runtime& runtime) {
  const int64_t visibles = job.visibles, hiddens = job.hiddens, weights = visibles * hiddens;
  if (!job.is_contiguous() || job.phases[0].values.across != 1 ||
      job.phases[1].values.across != 1 ||
      weights > (job.rows() <= kFewRows ? kMostWeights : kCachedWeights))
    return false;
  const std::vector<float> shares = job.equal_shares(rate);
  job.shares = {shares.data(), 0, 1};
  // Of the visibles times their precision, as if those were bits. That is right for the weights and
  // the hidden bias.
  const Buffer<float> energies(job.rows()), slopes(weights + hiddens + visibles);
  const Contrasted out = {energies.at(0), slopes.at(0), slopes.at(weights + hiddens),
                          slopes.at(weights)};
  if (!contrast_densely(job, out, runtime)) return false;

  const auto own = [](Matrix parameter) { return const_cast<float*>(parameter.data); };
  const double cost = visibles * (4.0 * hiddens + kReadCost * job.rows());
  runtime.each(divide_up(visibles, kTile), cost, [&](int64_t band) {
    const int64_t from = band * kTile, end = from + width_at(from, visibles);
    const Moments moments(job, from, int(end - from));
    for (int64_t i = from; i < end; ++i) {
      const float coupled =
          move_row(own(job.weight) + i * hiddens, out.weight + i * hiddens, hiddens);
      own(job.visible_bias)[i] += moments.first[i - from] * job.precision[i];
      if (log_variance)
        log_variance[i] += moments.second[i - from] * job.precision[i] / 2 + coupled;
    }
  });
  for (int64_t j = 0; j < hiddens; ++j) own(job.hidden_bias)[j] -= out.hidden_bias[j];
  return true;
}

}  // namespace fastrbm::cpu
