// Sums over a real-valued layer: a matrix product whose order of additions is the same for every
// row, however the rows are divided. A BLAS makes no such promise across thread counts.
#pragma once

#include "cpu/simd/panels.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Six rows of accumulators take three quarters of the registers. Fewer rows take more columns, so
// that enough additions are independent.
constexpr int kProductRows = 6;
constexpr int vectors_for(int rows) {
  const int vectors = kRegisters / 8 * (rows == 1 ? 4 : rows == 2 ? 2 : 1);
  return vectors < kVectors ? vectors : kVectors;
}

// More values than this (1 MiB) leave L2 between one target tile and the next.
constexpr int64_t kCachedValues = 1 << 18;

// Fetches the next 64 x 64 weights, a share at a time, while these are in use.
struct Lookahead {
  const float* from;
  int64_t offset, stride;   // in bytes
  int share, left = kTile;  // runs
  int length = 4 * kTile;   // of a run, in bytes

  FASTRBM_INLINE void advance() {
    for (int i = 0; i < share && left > 0; ++i, --left, offset += stride) {
      for (int byte = 0; byte < length; byte += 64) prefetch(from, offset + byte);
      prefetch(from, offset + length - 1);
    }
  }
};

// The product of some rows of one source tile with its `depth` rows of the panel.
struct Factors {
  const float* values;  // [row][64]
  const float* panel;
  int depth, width;
  const float* start;  // [row][64]; null for zero
  float* sums;
  bool pads;
  bool fetches;  // the values of the rows to come
};

template <int Rows, int Vectors = vectors_for(Rows)>
FASTRBM_INLINE void multiply_rows(const Factors& factors, int64_t first_row, Lookahead& next) {
  const float* values = factors.values + first_row * kTile;
  for (int column = 0; column + Vectors * kLanes <= kTile; column += Vectors * kLanes) {
    Floats total[Rows][Vectors] = {};
    if (column >= factors.width && (factors.start == factors.sums || !factors.pads)) break;
    next.advance();
    const int depth = column < factors.width ? factors.depth : 0;
    const auto add = [&](int k) __attribute__((always_inline)) {
      Floats weights[Vectors];
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        weights[v] = read<Floats>(factors.panel + k * kTile + column + v * kLanes);
      }
      FASTRBM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats value = splat(values[r * kTile + k]);
        FASTRBM_UNROLL
        for (int v = 0; v < Vectors; ++v) total[r][v] = fma(value, weights[v], total[r][v]);
      }
    };
    // The third band on is asked for a line at a time. It may lie in the next source tile.
    const int lines = factors.fetches && column == 0 && depth == kTile ? 4 * Rows : 0;
    for (int k = 0; k < lines; ++k) prefetch(values, 64 * (12 * Rows + k)), add(k);
    for (int k = lines; k < depth; ++k) add(k);
    FASTRBM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int64_t at = (first_row + r) * kTile + column + v * kLanes;
        write(factors.sums + at,
              factors.start ? total[r][v] + read<Floats>(factors.start + at) : total[r][v]);
      }
    }
  }
  // Three vectors leave one of padding.
  for (int r = 0; Vectors == 3 && factors.pads && r < Rows; ++r) {
    const int64_t at = (first_row + r + 1) * kTile - kLanes;
    write(factors.sums + at, factors.start ? read<Floats>(factors.start + at) : Floats{});
  }
}

// Advances `row` over a tile of one or two vectors, until fewer than four rows are left.
template <int Rows>
FASTRBM_INLINE void multiply_narrow(const Factors& factors, int64_t& row, int64_t end_row,
                                    Lookahead& next) {
  for (; row + Rows <= end_row; row += Rows) {
    factors.width <= kLanes ? multiply_rows<Rows, 1>(factors, row, next)
                            : multiply_rows<Rows, 2>(factors, row, next);
  }
  if constexpr (Rows > 4) multiply_narrow<Rows - 4>(factors, row, end_row, next);
}

template <int Rows>
FASTRBM_INLINE void multiply_tile(const Factors factors, int64_t row, int64_t end_row,
                                  Lookahead& next) {
  if constexpr (Rows == kProductRows && kLanes == 16) {
    if (factors.width <= 2 * kLanes) multiply_narrow<2 * Rows>(factors, row, end_row, next);
    for (; factors.width <= 3 * kLanes && row + 8 <= end_row; row += 8)
      multiply_rows<8, 3>(factors, row, next);
  }
  for (; row + Rows <= end_row; row += Rows) multiply_rows<Rows>(factors, row, next);
  if constexpr (Rows > 1) multiply_tile<Rows - 1>(factors, row, end_row, next);
}

FASTRBM_INLINE uint64_t units_on(const Factors& factors, int64_t row) {
  const float* values = factors.values + row * kTile;
  return first_bits(factors.depth) &
         bits_where([&](int v) { return read<Floats>(values + v * kLanes) != 0.0f; });
}

// Adds up the panel's rows for the units that are not 0, which gives the bits of the product. It
// declines if those are more than half, as sites' probabilities can be and their indices cannot.
bool gather_tile(const Factors& factors, int64_t rows) {
  int64_t on = 0;
  for (int64_t row = 0; row < rows; ++row) on += __builtin_popcountll(units_on(factors, row));
  if (on > rows * (kTile / 2)) return false;
  for (int64_t row = 0; row < rows; ++row) {
    Row total = {};
    for (uint64_t left = units_on(factors, row); left; left &= left - 1) {
      const int k = __builtin_ctzll(left);
      const Floats value = splat(factors.values[row * kTile + k]);
      FASTRBM_UNROLL
      for (int v = 0; v < kVectors; ++v)
        total[v] = fma(value, read<Floats>(factors.panel + k * kTile + v * kLanes), total[v]);
    }
    FASTRBM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = row * kTile + v * kLanes;
      write(factors.sums + at,
            factors.start ? total[v] + read<Floats>(factors.start + at) : total[v]);
    }
  }
  return true;
}

// One source tile at a time: its 16 KiB of the panel stay in L1 for all the rows.
void sum_by_products(const Source& source, const Product& product, float* sums) {
  const Strip& strip = product.strip;
  const int width = width_of(*strip.target, strip.tile);
  const int64_t turns = source.rows / kProductRows * kVectors / vectors_for(kProductRows);
  const int share = int(kTile / (turns + 1) + 1);
  const bool of_sites = strip.source->kind == Kind::kCategorical;
  const bool fetches = source.rows * source.units > kCachedValues;
  alignas(64) float part[kTile * kTile];
  for (int64_t first = product.first; first < product.end; first += kTile) {
    const int depth = int(smaller(kTile, product.end - first));
    const float* panel = product.panel ? product.panel + (first - product.first) * kTile : part;
    Lookahead next = {panel, 4 * depth * kTile, 4 * kTile, share, depth, 4 * width};
    if (!product.panel) {
      const int64_t down = strip.source_stride, across = strip.target_stride;
      next = {strip.weights, 4 * ((first + kTile) * down + strip.tile * kTile * across),
              4 * (across == 1 ? down : across), share};
      across == 1 ? next.length = 4 * width : next.left = width;
      pack_floats(strip, first, depth, part);
    }
    const float* start = first == product.first ? product.start : sums;
    const float* values = source.values + first * source.rows;
    const Factors factors = {values, panel, depth, width, start, sums, product.pads, fetches};
    if (of_sites && gather_tile(factors, source.rows)) continue;
    multiply_tile<kProductRows>(factors, 0, source.rows, next);
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
