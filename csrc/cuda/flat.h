// Kernels in which each thread takes some of a flat range, and none waits for another.
#pragma once

#include <algorithm>

#include "cuda/launch.h"

namespace fastrbm::cuda {

constexpr int kThreads = 256, kMostBlocks = 4096;

// Calls visit(i) for this thread's share of [0, count).
template <class Visit>
__device__ __forceinline__ void for_each_index(int64_t count, Visit visit) {
  const int64_t threads = int64_t(gridDim.x) * kThreads;
  for (int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x; i < count; i += threads) visit(i);
}

inline Shape shape_for(int64_t count) {
  const int64_t blocks = std::min<int64_t>((count + kThreads - 1) / kThreads, kMostBlocks);
  return {dim3(unsigned(blocks)), kThreads};
}

}  // namespace fastrbm::cuda
