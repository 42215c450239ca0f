// The exact inverse of a gated autoregressive step, for one band of rows.
//
// The lanes hold rows, so the weights are read where they lie, and none behind the mask is read at
// all. Units are found in the order of their degrees. The first of each few takes, for all of them,
// the terms that it sees: that is a dense product, and leaves each of the others a short tail.
#pragma once

#include "cpu/simd/activations.h"
#include "cpu/simd/gated.h"
#include "cpu/simd/strided.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

constexpr int kBandVectors = kBand / kLanes;
// As many as keep the multipliers busy, with their sums in at most three quarters of the registers.
constexpr int kUnitsAtOnce = kRegisters * 3 / 4 / kBandVectors < 6 ? 3 : kLanes == 16 ? 8 : 6;

using Band = Floats[kBandVectors];

// Writes unit u to own[u], and may write partial sums to the units after it.
void find_unit(const SortedLayer& layer, int64_t u, const float* below, Band* own) {
  const int64_t lead = u - u % kUnitsAtOnce;
  if (u == lead) {
    Floats total[kUnitsAtOnce][kBandVectors] = {};
    StridedRows<kUnitsAtOnce>(layer.weight, u, layer.units)
        .add_products(below, kBand, 0, layer.seen[u], total);
    FASTRBM_UNROLL
    for (int i = 0; i < kUnitsAtOnce; ++i) {
      FASTRBM_UNROLL
      for (int v = 0; v < kBandVectors; ++v) own[smaller(u + i, layer.units - 1)][v] = total[i][v];
    }
  }
  Floats tail[1][kBandVectors] = {};
  StridedRows<1>(layer.weight, u, layer.units)
      .add_products(below, kBand, layer.seen[lead], layer.seen[u], tail);
  for (int v = 0; v < kBandVectors; ++v) own[u][v] = (own[u][v] + tail[0][v]) + layer.bias(0, u);
}

void invert_band(const Inversion& job, int64_t first_row, int rows, float* scratch) {
  Band* const x = reinterpret_cast<Band*>(scratch);
  for (int r = 0; r < kBand; ++r) {
    for (int64_t d = 0; d < job.columns; ++d) {
      scratch[d * kBand + r] = r < rows ? job.y(first_row + r, d) : 0.0f;
    }
  }
  for (int64_t d = 0; d < job.columns; ++d) {
    Band *below = x, *own = x + job.columns;
    for (const SortedLayer* layer = job.layers; layer < job.layers + job.n_layers; ++layer) {
      const int64_t first = layer->ready[d], end = layer->ready[d + 1];
      for (int64_t u = first; u < end; ++u) {
        find_unit(*layer, u, reinterpret_cast<const float*>(below), own);
      }
      activate(layer->activation, reinterpret_cast<Floats*>(own + first),
               (end - first) * kBandVectors);
      below = own, own += layer->units;
    }
    for (int v = 0; v < kBandVectors; ++v) {
      x[d][v] = gated(x[d][v], below[2 * d][v], gate_of(below[2 * d + 1][v]));
    }
    for (int r = 0; job.held.data && r < rows; ++r) {
      float& value = scratch[d * kBand + r];
      value = job.held(first_row + r, d) != 0 ? job.y(first_row + r, d) : value;
    }
  }
  for (int r = 0; r < rows; ++r) {
    float* to = job.x + (first_row + r) * job.columns;
    for (int64_t d = 0; d < job.columns; ++d) to[d] = scratch[d * kBand + r];
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
