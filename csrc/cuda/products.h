// Float32 products on the bfloat16 tensor cores. A float32 value is the sum of three bfloat16
// terms.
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

  template <int kTerms>
  __device__ __forceinline__ void add(const Fragment (&left)[kTerms],
                                      const Fragment (&right)[kTerms]) {
    FASTRBM_UNROLL
    for (int i = 0; i < kTerms; ++i) {
      FASTRBM_UNROLL
      for (int j = 0; i + j < kTerms; ++j) {
        mma(by_order[i + j][0], left[i], right[j].pairs[0], right[j].pairs[1]);
        mma(by_order[i + j][1], left[i], right[j].pairs[2], right[j].pairs[3]);
      }
    }
  }

  __device__ __forceinline__ float at(int chain, int word) const {
    const int half = word / 2, i = 2 * chain + word % 2;
    return by_order[0][half][i] + (by_order[1][half][i] + by_order[2][half][i]);
  }

  __device__ __forceinline__ void add_to(Values& values) const {
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) values[i / 4][i % 4] += at(i / 4, i % 4);
  }
};

// Adds some tiles of a message times their weights, from a lane's places in [tile][term][lane].
template <int kTerms>
__device__ __forceinline__ void add_terms(Fields& fields, const Fragment* message,
                                          const Fragment* weights, Span tiles) {
#pragma unroll 2
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    Fragment left[kTerms], right[kTerms];
    FASTRBM_UNROLL
    for (int i = 0; i < kTerms; ++i) {
      left[i] = message[(tile * kTerms + i) * kWarp];
      right[i] = weights[(tile * kTerms + i) * kWarp];
    }
    fields.add(left, right);
  }
}

__device__ __forceinline__ void add_terms(Fields& fields, const Fragment* message,
                                          const Fragment* weights, Span tiles, int terms) {
  if (terms == 3) return add_terms<3>(fields, message, weights, tiles);
  if (terms == 2) return add_terms<2>(fields, message, weights, tiles);
  add_terms<1>(fields, message, weights, tiles);
}

// The caller's weights from one side into a lane's two columns of the right operands of a tile.
class Columns {
 public:
  __device__ __forceinline__ Columns(const Problem& problem, int index, int side, int tile)
      : inputs_(problem.layers[index - 1 + 2 * side].units) {
    const Matrix& matrix = problem.matrices[index - 1 + side];
    const int g = threadIdx.x % kWarp / 4;
    stride_ = side ? matrix.upper_stride : matrix.lower_stride;
    FASTRBM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int unit = unit_of(tile, g / 2, 2 * half + g % 2);
      const int64_t offset = unit * (side ? matrix.lower_stride : matrix.upper_stride);
      real_[half] = unit < problem.layers[index].units;
      data_[half] = matrix.data + (real_[half] ? offset : 0);
    }
  }

  __device__ __forceinline__ float at(int half, int input) const {
    const float weight = __ldg(data_[half] + (input < inputs_ ? input : 0) * stride_);
    return real_[half] && input < inputs_ ? weight : 0.0f;
  }

  // The terms of those from one of the neighbour's tiles.
  __device__ __forceinline__ void split(Fragment (&terms)[3], int tile) const {
    Values x;
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) x[i / 4][i % 4] = at(i / 4, unit_of(tile, threadIdx.x % 4, i % 4));
    FASTRBM_UNROLL
    for (int i = 0; i < 3; ++i) {
      terms[i] = {{take_term(x[0][0], x[0][1]), take_term(x[0][2], x[0][3]),
                   take_term(x[1][0], x[1][1]), take_term(x[1][2], x[1][3])}};
    }
  }

 private:
  const float* data_[2];
  int64_t stride_;
  int inputs_;
  bool real_[2];
};

// The packed weights of a link into a tile.
__device__ __forceinline__ Fragment* packed_weights(const Problem& problem, const Link& link,
                                                    int tile) {
  return problem.weights + link.offset + int64_t(tile) * link.depth * link.width * kWarp;
}

}  // namespace fastrbm::cuda
