// Sums over a real-valued layer: a matrix product whose order of additions is the same for every
// row, however the rows are divided. A BLAS makes no such promise across thread counts.
#pragma once

#include "cpu/simd/panels.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Six rows of accumulators take three quarters of the registers.
constexpr int kProductRows = 6, kProductVectors = kRegisters / 8;

// The product of some rows of one source tile with its `depth` rows of the panel.
struct Factors {
  const float* values;  // [row][64]
  const float* panel;
  int depth, width;
  const float* start;  // [row][64]; null for zero
  float* sums;
};

template <int Rows>
FASTRBM_INLINE void multiply_rows(const Factors& factors, int64_t first_row) {
  const float* values = factors.values + first_row * kTile;
  for (int column = 0; column < kTile; column += kProductVectors * kLanes) {
    Floats total[Rows][kProductVectors] = {};
    const int depth = column < factors.width ? factors.depth : 0;
    for (int k = 0; k < depth; ++k) {
      Floats weights[kProductVectors];
      FASTRBM_UNROLL
      for (int v = 0; v < kProductVectors; ++v) {
        weights[v] = read<Floats>(factors.panel + k * kTile + column + v * kLanes);
      }
      FASTRBM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats value = splat(values[r * kTile + k]);
        FASTRBM_UNROLL
        for (int v = 0; v < kProductVectors; ++v) total[r][v] = fma(value, weights[v], total[r][v]);
      }
    }
    FASTRBM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FASTRBM_UNROLL
      for (int v = 0; v < kProductVectors; ++v) {
        const int64_t at = (first_row + r) * kTile + column + v * kLanes;
        write(factors.sums + at,
              factors.start ? total[r][v] + read<Floats>(factors.start + at) : total[r][v]);
      }
    }
  }
}

template <int Rows>
FASTRBM_INLINE void multiply_tile(const Factors factors, int64_t row, int64_t end_row) {
  for (; row + Rows <= end_row; row += Rows) multiply_rows<Rows>(factors, row);
  if constexpr (Rows > 1) multiply_tile<Rows - 1>(factors, row, end_row);
}

// One source tile at a time: its 16 KiB of the panel stay in L1 for all the rows.
void sum_by_products(const Source& source, const Product& product, float* sums) {
  const int width = width_of(*product.strip.target, product.strip.tile);
  alignas(64) float part[kTile * kTile];
  for (int64_t first = product.first; first < product.end; first += kTile) {
    const int depth = int(smaller(kTile, product.end - first));
    if (!product.panel) pack_part(product.strip, first, depth, part);
    multiply_tile<kProductRows>(
        {source.values + first * source.rows, product.panel ? product.panel + first * kTile : part,
         depth, width, first == product.first ? product.start : sums, sums},
        0, source.rows);
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
