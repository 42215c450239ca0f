// Splitting the weights into terms, in the order that the products read them.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/products.h"

namespace fastrbm::cuda {
namespace {

constexpr int kThreads = 256, kMostBlocks = 4096;

// blockIdx.y names a link: twice its layer, plus its side.
__global__ void __launch_bounds__(kThreads)
    pack_weights(const __grid_constant__ Problem problem, const __grid_constant__ Weights weights) {
  const int index = blockIdx.y / 2, side = blockIdx.y % 2;
  const Layer& target = problem.layers[index];
  if (target.links[side].offset < 0) return;
  const Layer& source = problem.layers[index - 1 + 2 * side];
  const Weights::Matrix& matrix = weights.matrices[index - 1 + side];
  const int64_t source_stride = side ? matrix.upper_stride : matrix.lower_stride;
  const int64_t target_stride = side ? matrix.lower_stride : matrix.upper_stride;

  // In the right operand of each half, lane 4g + q has column g and the rows of its own q.
  const int lane = threadIdx.x % kWarp, g = lane / 4;
  const int64_t count = int64_t(target.tiles) * source.tiles;
  const int64_t warps = int64_t(gridDim.x) * kThreads / kWarp;
  for (int64_t i = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / kWarp; i < count; i += warps) {
    Values x;
    FASTRBM_UNROLL
    for (int j = 0; j < 8; ++j) {
      const int to = unit_of(int(i / source.tiles), g / 2, j / 4 * 2 + g % 2);
      const int from = unit_of(int(i % source.tiles), lane % 4, j % 4);
      const bool real = to < target.units && from < source.units;
      x[j / 4][j % 4] = real ? matrix.data[to * target_stride + from * source_stride] : 0.0f;
    }
    Fragment* out = problem.weights + target.links[side].offset + i * problem.weight_terms * kWarp;
    for (int term = 0; term < problem.weight_terms; ++term) {
      out[term * kWarp + lane] = {{take_term(x[0][0], x[0][1]), take_term(x[0][2], x[0][3]),
                                   take_term(x[1][0], x[1][1]), take_term(x[1][2], x[1][3])}};
    }
  }
}

}  // namespace

void pack(const Plan& plan, const Problem& problem, const Weights& weights, void* stream) {
  int64_t most = 0;
  for (int i = 1; i < problem.n_layers; ++i) {
    most = std::max(most, int64_t(problem.layers[i - 1].tiles) * problem.layers[i].tiles);
  }
  const int64_t blocks = std::min<int64_t>((most * kWarp + kThreads - 1) / kThreads, kMostBlocks);
  const Shape shape = {dim3(unsigned(blocks), 2 * problem.n_layers), kThreads};
  launch(pack_weights, plan.device, shape, stream, problem, weights);
}

}  // namespace fastrbm::cuda
