// The energy of given states. A layer without a state is summed out, which gives the free energy.
#include "cuda/flat.h"
#include "cuda/products.h"

namespace fastrbm::cuda {
namespace {

// A block takes 16 rows and a strip of four tiles, whose inputs this many warps each divide.
constexpr int kStrip = 4, kMostShares = 4;

__host__ __device__ __forceinline__ int strips_of(const Layer& layer) {
  return (layer.tiles + kStrip - 1) / kStrip;
}

// Leaves the tile's fields with the warp that has the first share.
__device__ __forceinline__ void find_fields(Values& values, const Problem& problem,
                                            const Worker& worker, int index, int tile) {
  const int share = worker.warp / kStrip, shares = worker.warps / kStrip;
  const int depth = problem.layers[index - 1].tiles;
  Fields fields;
  const Columns columns(problem, index, 0, tile);
#pragma unroll 2
  for (int chunk = depth * share / shares; chunk < depth * (share + 1) / shares; ++chunk) {
    Values x;
    for_each_site<Row<>>(problem, index - 1, worker, chunk, [&](const auto& row, Site site) {
      const float sent = row.scale(site.unit) * row.state(site.unit);
      x[site.chain][site.word] = site.real ? sent : 0.0f;
    });
    const Fragment left[3] = {take_term(x), take_term(x), take_term(x)};
    Fragment right[3];
    columns.split(right, chunk);
    fields.add(left, right);
  }
  fields.add_to(values);
  float* own = reinterpret_cast<float*>(shared_memory()) + threadIdx.x;
  FASTRBM_UNROLL
  for (int i = 0; i < 8; ++i) own[i * blockDim.x] = values[i / 4][i % 4];
  __syncthreads();
  for (int other = 1; share == 0 && other < shares; ++other) {
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i)
      values[i / 4][i % 4] += own[i * blockDim.x + other * kStrip * kWarp];
  }
}

// blockIdx.y counts the strips of all the layers from the top, as the lowest has no products.
template <Scope kScope>
__global__ void __launch_bounds__(kStrip * kMostShares * kWarp)
    energies(const __grid_constant__ Problem problem) {
  const Worker worker(problem);
  int index = problem.n_layers - 1, strip = blockIdx.y;
  while (strip >= strips_of(problem.layers[index])) strip -= strips_of(problem.layers[index--]);
  const Layer& layer = problem.layers[index];
  const int tile = strip * kStrip + worker.warp % kStrip;
  Values fields = {};
  if (index > 0) find_fields(fields, problem, worker, index, tile);
  if (worker.warp >= kStrip) return;
  double sums[2] = {};
  for_each_unit<kScope>(problem, index, worker, tile, [&](const auto& row, Site site) {
    const auto unit = row.own(site.unit);
    const float input = unit.scale * fields[site.chain][site.word], x = row.state(site.unit);
    const float energy = layer.state.data ? unit.energy(x) - (index > 0 ? input * x : 0.0f)
                                          : -unit.log_partition(input);
    sums[site.chain] += site.real ? energy : 0.0f;
    if (layer.out) write(layer, worker, site, unit.mean(input));
  });
  worker.give(problem, problem.sums + int64_t(blockIdx.y) * kStrip * problem.rows, sums, true);
}

__global__ void __launch_bounds__(kThreads)
    add_parts(const double* sums, int parts, int rows, float* out) {
  const int lane = threadIdx.x % kWarp;
  for_each_index(int64_t(rows) * kWarp, [&](int64_t i) {
    double total = 0;
    for (int64_t part = lane; part < parts; part += kWarp) total += sums[part * rows + i / kWarp];
    for (int far = kWarp / 2; far > 0; far /= 2) total += __shfl_xor_sync(0xFFFFFFFF, total, far);
    if (lane == 0) out[i / kWarp] = float(total);
  });
}

}  // namespace

int score_parts(const Problem& problem) {
  int strips = 0;
  for (int i = 0; i < problem.n_layers; ++i) strips += strips_of(problem.layers[i]);
  return strips * kStrip;
}

void score(int device, const Problem& problem, float* out, void* stream) {
  int depth = 0;
  for (int i = 1; i < problem.n_layers; ++i) depth = std::max(depth, problem.layers[i - 1].tiles);
  const int parts = score_parts(problem);
  const int threads = kStrip * std::clamp(depth / 2, 1, kMostShares) * kWarp;
  const dim3 blocks(unsigned(divide_up(problem.rows, kChains)), parts / kStrip);
  const auto kernel =
      problem.scope == Scope::kAny ? energies<Scope::kAny> : energies<Scope::kLight>;
  launch(kernel, device, {blocks, threads, 8 * threads * int(sizeof(float))}, stream, problem);
  const double* sums = problem.sums;
  launch(add_parts, device, shape_for(int64_t(problem.rows) * kWarp), stream, sums, parts,
         problem.rows, out);
}

}  // namespace fastrbm::cuda
