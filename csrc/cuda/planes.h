// Products of bits or spins with weights on a grid, as fastrbm/_backends/grids.py specifies them.
// The weights are three int8 planes, and the int32 sums are exact.
#pragma once

#include "cuda/products.h"

namespace fastrbm::cuda {

// The steps of the grids of a tile's units, by q. That of a unit which has no grid is negative.
__device__ __forceinline__ Words* steps_of(const Problem& problem, int index, int side, int tile) {
  const Layer& layer = problem.layers[index];
  return reinterpret_cast<Words*>(packed_weights(problem, layer.links[side], layer.tiles)) +
         4 * tile;
}

// A lane's share of a tile of sums, by plane from the highest.
struct Sums {
  int by_plane[kPlanes][2][4] = {};

  // Adds one or more chunks, and calls `await` before it reads the message. Each fragment of the
  // weights is asked for a whole chunk ahead.
  //
  // Lane 4g + q takes its inputs from word g of the chunk's tile q, and so in their own order. The
  // second chain's bits are left a place higher, which saves a shift and doubles its sums.
  template <bool kSpins, class Read, class Await>
  __device__ __forceinline__ void add(const uint32_t* message, const Fragment* weights, int chunks,
                                      Read read, Await await) {
    Fragment right[kBitChunk];
    FASTRBM_UNROLL
    for (int i = 0; i < kBitChunk; ++i) right[i] = read(weights + i * kWarp);
    await();
    uint32_t next = *message;
    const auto add_chunk = [&](bool more) {
      const uint32_t bits = kSpins ? ~next : next;
      message += kWarp, weights += kBitChunk * kWarp;
      if (more) next = *message;
      FASTRBM_UNROLL
      for (int step = 0; step < 2; ++step) {
        Fragment left;
        FASTRBM_UNROLL
        for (int i = 0; i < 4; ++i) {
          const uint32_t ones = 0x01010101u << i % 2, x = bits >> (4 * step + i / 2 * 2) & ones;
          left.pairs[i] = kSpins ? x * (i % 2 ? 0x7Eu : 0xFEu) + ones : x;
        }
        FASTRBM_UNROLL
        for (int plane = 0; plane < kPlanes; ++plane) {
          const int i = step * kPlanes + plane;
          mma(by_plane[plane][0], left, right[i].pairs[0], right[i].pairs[1]);
          mma(by_plane[plane][1], left, right[i].pairs[2], right[i].pairs[3]);
          if (more) right[i] = read(weights + i * kWarp);
        }
      }
    };
#pragma unroll 1
    for (int chunk = 1; chunk < chunks; ++chunk) add_chunk(true);
    add_chunk(false);
  }

  __device__ __forceinline__ void add_to(Values& values, const Words& steps) const {
    FASTRBM_UNROLL
    for (int j = 0; j < 8; ++j) {
      const int chain = j / 4, word = j % 4, half = word / 2, i = 2 * chain + word % 2;
      const float low = fmaf(float(by_plane[1][half][i]), 256.0f, float(by_plane[2][half][i]));
      const float total = fmaf(float(by_plane[0][half][i]), 65536.0f, low);
      values[chain][word] += total * (chain ? 0.5f * steps.of[word] : steps.of[word]);
    }
  }
};

struct Tiled {
  Values values;
};

// The slow way to a tile's fields from a layer of bits, in float32 from the caller's weights. It is
// for a unit that has no grid, and for a `given` start, which may hold probabilities. As a call, it
// takes no registers from the quick way.
__device__ __noinline__ inline Tiled add_off_grid(Tiled fields, const Problem& problem, int index,
                                                  int side, int tile, const uint32_t* bits,
                                                  bool given, uint32_t first_row,
                                                  uint32_t second_row) {
  const Layer& from = problem.layers[index - 1 + 2 * side];
  const Matrix& matrix = problem.matrices[index - 1 + side];
  const int64_t input_stride = side ? matrix.upper_stride : matrix.lower_stride;
  const int lane = threadIdx.x % kWarp;
  const float* states[2] = {from.state.row(first_row), from.state.row(second_row)};
  const float* columns[4];
  FASTRBM_UNROLL
  for (int word = 0; word < 4; ++word) {
    const int unit = unit_of(tile, lane % 4, word);
    const int64_t stride = side ? matrix.lower_stride : matrix.upper_stride;
    columns[word] = matrix.data + (unit < problem.layers[index].units ? unit : 0) * stride;
  }
  // The lanes read 16 inputs' values at once, and then hand them round.
#pragma unroll 1
  for (int first = 0; first < from.units; first += 16) {
    float weights[2][4], sent[4][2];
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int input = first + i / 4 * 8 + lane / 4;
      weights[i / 4][i % 4] = input < from.units ? __ldg(columns[i % 4] + input * input_stride) : 0;
    }
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int input = first + i / 2 * 4 + lane % 4, chain = i % 2;
      const uint32_t word = bits[first / 64 * 32 + i / 2 * 8 + lane / 4];
      const bool on = word >> (lane % 4 * 8 + input % 64 / 16 * 2 + chain) & 1;
      const float drawn = on ? 1.0f : 1.0f - from.gap;
      const float* start = states[chain] + input * from.state.unit_stride;
      sent[i / 2][chain] = given && input < from.units ? __ldg(start) : drawn;
    }
    FASTRBM_UNROLL
    for (int i = 0; i < 16; ++i) {
      float x[2];
      FASTRBM_UNROLL
      for (int chain = 0; chain < 2; ++chain) {
        x[chain] = __shfl_sync(0xFFFFFFFF, sent[i / 4][chain], lane / 4 * 4 + i % 4);
      }
      FASTRBM_UNROLL
      for (int word = 0; word < 4; ++word) {
        const float weight = __shfl_sync(0xFFFFFFFF, weights[i / 8][word], i % 8 * 4 + lane % 4);
        fields.values[0][word] = fmaf(x[0], weight, fields.values[0][word]);
        fields.values[1][word] = fmaf(x[1], weight, fields.values[1][word]);
      }
    }
  }
  return fields;
}

}  // namespace fastrbm::cuda
