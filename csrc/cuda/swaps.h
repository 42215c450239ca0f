// Pairing rungs and deciding their swaps, as fastrbm/_backends/swaps.py does.
#pragma once

#include "cuda/tile.h"

namespace fastrbm::cuda {

constexpr int64_t kUp = 1, kDown = 2;  // headings

// Whether it is the turn of the pair (rung, rung + 1).
__device__ __forceinline__ bool is_tried(uint32_t rung, uint64_t parity) {
  return (rung + parity) % 2 == 0;
}

// Metropolis's rule, for the pair whose lower rung has the row `lower`: a swap must exceed this.
__device__ __forceinline__ double least_log_ratio(Key key, uint32_t lower) {
  uint64_t words[1][4] = {{0, lower, key.offset, key.offset >> 32}};
  encrypt(words, key);
  return log((uint32_t(words[0][0]) + 0.5) * 0x1p-32);
}

__device__ __forceinline__ bool accepts(double log_ratio, Key key, uint32_t lower) {
  return least_log_ratio(key, lower) < log_ratio;
}

}  // namespace fastrbm::cuda
