// Float32 products on the bfloat16 tensor cores. A float32 value is the sum of three bfloat16
// terms, and 0 or 1 needs only the first.
#pragma once

#include "cuda/tile.h"

namespace fastrbm::cuda {

// Returns the next term of a pair of values, and leaves them with what remains.
__device__ __forceinline__ uint32_t take_term(float& low, float& high) {
  const uint32_t pair = round_pair(low, high);
  low -= __uint_as_float(pair << 16);
  high -= __uint_as_float(pair & 0xFFFF0000u);
  return pair;
}

// The same for a lane's share of a tile, as the left operand of a product.
__device__ __forceinline__ Fragment take_term(Values& x) {
  return {{take_term(x[0][0], x[0][1]), take_term(x[1][0], x[1][1]), take_term(x[0][2], x[0][3]),
           take_term(x[1][2], x[1][3])}};
}

// A lane's share of a tile of fields. Tensor cores truncate their sums, so the small products are
// kept apart. That also gives the warp independent chains of instructions.
struct Fields {
  float by_order[3][2][4] = {};

  __device__ __forceinline__ void add(const Fragment (&left)[3], int left_terms,
                                      const Fragment (&right)[3], const Problem& problem) {
    FASTRBM_UNROLL
    for (int i = 0; i < 3; ++i) {
      FASTRBM_UNROLL
      for (int j = 0; i + j < 3; ++j) {
        if (i >= left_terms || j >= problem.weight_terms || i + j >= problem.terms) continue;
        mma(by_order[i + j][0], left[i], right[j].pairs[0], right[j].pairs[1]);
        mma(by_order[i + j][1], left[i], right[j].pairs[2], right[j].pairs[3]);
      }
    }
  }

  __device__ __forceinline__ float at(int chain, int word) const {
    const int half = word / 2, i = 2 * chain + word % 2;
    return by_order[0][half][i] + (by_order[1][half][i] + by_order[2][half][i]);
  }

  __device__ __forceinline__ void copy_to(Values& values) const {
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) values[i / 4][i % 4] = at(i / 4, i % 4);
  }
};

// Reads the `count` terms of tile `tile`, from a lane's place in [tile][term][lane].
__device__ __forceinline__ void load_terms(Fragment (&terms)[3], const Fragment* from, int tile,
                                           int count) {
  FASTRBM_UNROLL
  for (int i = 0; i < 3; ++i) {
    if (i < count) terms[i] = from[(int64_t(tile) * count + i) * kWarp];
  }
}

// Adds tiles [begin, end) of a message times their weights. The weights of several are asked for
// before any is used, as too few warps run here to hide the latency of L2.
__device__ __forceinline__ void add_message(Fields& fields, const Fragment* message, int terms,
                                            const Fragment* weights, int begin, int end,
                                            const Problem& problem) {
  constexpr int kAhead = 4;
  for (int first = begin; first < end; first += kAhead) {
    Fragment right[kAhead][3] = {};
    FASTRBM_UNROLL
    for (int i = 0; i < kAhead; ++i) {
      if (first + i < end) load_terms(right[i], weights, first + i, problem.weight_terms);
    }
    FASTRBM_UNROLL
    for (int i = 0; i < kAhead; ++i) {
      if (first + i >= end) break;
      Fragment left[3] = {};
      load_terms(left, message, first + i, terms);
      fields.add(left, terms, right[i], problem);
    }
  }
}

// Adds what some tiles of layer `source` send from the caller's state, which `sent(row, site)`
// gives.
template <bool kGaussian, class Sent>
__device__ __forceinline__ void add_given(Fields& fields, int source, Span tiles,
                                          const Fragment* weights, const Problem& problem,
                                          const Worker& worker, Sent sent) {
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    Fragment right[3] = {};
    load_terms(right, weights, tile, problem.weight_terms);
    Values x;
    for_each_site<kGaussian>(problem, source, worker, tile, [&](const auto& row, Site site) {
      const float value = sent(row, site);
      x[site.chain][site.word] = site.real ? value : 0.0f;
    });
    const Fragment left[3] = {take_term(x), take_term(x), take_term(x)};
    fields.add(left, 3, right, problem);
  }
}

// A lane's place in the packed weights from one side into a tile of layer `index`.
__device__ __forceinline__ const Fragment* packed_weights(const Problem& problem, int index,
                                                          int side, int tile, int lane) {
  const int depth = problem.layers[index - 1 + 2 * side].tiles;
  return problem.weights + problem.layers[index].links[side].offset +
         int64_t(tile) * depth * problem.weight_terms * kWarp + lane;
}

}  // namespace fastrbm::cuda
