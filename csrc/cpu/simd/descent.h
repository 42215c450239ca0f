// A step of gradient descent from a few rows, on weights that stay where they lie.
#pragma once

#include "cpu/simd/means.h"
#include "cpu/simd/products.h"
#include "cpu/simd/strided.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Adds the product of `count` rows of `left` with `depth` Rows to as many Rows of `sums`.
void add_small_product(Matrix left, int count, const Row* right, int depth, Row* sums) {
  constexpr int kRows = 4, kGroup = vectors_for(kProductRows);
  for (int row = 0; row < count; row += kRows) {
    const StridedRows<kRows> factors(left, row, count);
    for (int first = 0; first < kVectors; first += kGroup) {
      Floats total[kRows][kGroup] = {};
      factors.add_products(reinterpret_cast<const float*>(*right + first), kTile, 0, depth, total);
      FASTRBM_UNROLL
      for (int r = 0; r < kRows; ++r) {
        FASTRBM_UNROLL
        for (int v = 0; v < kGroup; ++v) {
          if (row + r < count) sums[row + r][first + v] += total[r][v];
        }
      }
    }
  }
}

void descend_tile(const Descent& job) {
  alignas(64) Row means[kDescentRows], panel[kTile];
  const auto fetch = [&](int64_t first) {
    const int count = int(smaller(kTile, job.visibles - first));
    pack_matrix({job.weight + first * job.pitch, job.pitch, 1}, count, job.width,
                reinterpret_cast<float*>(panel));
    return count;
  };
  Row bias;
  pack_matrix({job.bias, 0, 1}, 1, job.width, reinterpret_cast<float*>(bias));
  for (int r = 0; r < job.rows; ++r) __builtin_memcpy(means[r], bias, sizeof bias);
  for (int64_t first = 0; first < job.visibles; first += kTile) {
    add_small_product(job.visible.from(0, first), job.rows, panel, fetch(first), means);
  }
  // A parameter takes its whole step at once: the shares are far below its last bit, and cancel.
  Row step = {};
  for (int r = 0; r < job.rows; ++r) {
    for (int v = 0; v < kVectors; v += kInStep) sigmoid_each(means[r] + v);
    for (int v = 0; v < kVectors; ++v) step[v] += means[r][v] *= job.shares[r];
  }
  for (int v = 0; v < kVectors; ++v) bias[v] += step[v];
  write_row(job.bias, bias, job.width);
  for (int64_t first = 0; first < job.visibles; first += kTile) {
    const int count = fetch(first);
    add_small_product(job.visible.from(0, first).transposed(), count, means, job.rows, panel);
    for (int i = 0; i < count; ++i)
      write_row(job.weight + (first + i) * job.pitch, panel[i], job.width);
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
