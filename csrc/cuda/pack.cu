// Splitting the weights into terms or planes, in the order that the products read them.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/planes.h"

namespace fastrbm::cuda {
namespace {

constexpr int kPackingWarps = 32;

// As in fastrbm/_backends/grids.py.
constexpr float kMostSteps = 127 * 65536, kLeastPeak = 0x1p-100f, kSafePeak = 8;

// Combines a value for each of a lane's two columns with those of all who share the column.
template <class Combine>
__device__ __forceinline__ void over_columns(int (&values)[2], int* scratch, Combine combine) {
  const int warps = blockDim.x / kWarp, g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
  const auto over_lanes = [&](int x) {
    x = combine(x, __shfl_xor_sync(0xFFFFFFFF, x, 1));
    return combine(x, __shfl_xor_sync(0xFFFFFFFF, x, 2));
  };
  FASTRBM_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int own = over_lanes(values[half]);
    if (q == 0) scratch[threadIdx.x / kWarp * 16 + 8 * half + g] = own;
  }
  __syncthreads();
  FASTRBM_UNROLL
  for (int half = 0; half < 2; ++half) {
    int total = 0;
    for (int warp = q; warp < warps; warp += 4) {
      total = combine(total, scratch[warp * 16 + 8 * half + g]);
    }
    values[half] = over_lanes(total);
  }
}

// A lane's sixteen weights in a step of 32 inputs, of which each half has eight.
__device__ __forceinline__ void read_step(float (&weights)[16], const Columns& columns, int step) {
  FASTRBM_UNROLL
  for (int i = 0; i < 16; ++i) {
    weights[i] = columns.at(i / 8, 32 * step + i / 4 % 2 * 16 + threadIdx.x % 4 * 4 + i % 4);
  }
}

__device__ __forceinline__ void pack_planes(const Columns& columns, int inputs, int depth,
                                            float safe_peak, Fragment* out, Words* steps) {
  const int warps = blockDim.x / kWarp;
  int* scratch = reinterpret_cast<int*>(shared_memory());
  // As integers, magnitudes keep their order, and NaN is the largest.
  const auto larger = [](int x, int y) { return x > y ? x : y; };
  int peaks[2] = {}, surplus[2] = {}, last = -1;
  float weights[16];
  for (int step = threadIdx.x / kWarp; step < 2 * depth; step += warps) {
    read_step(weights, columns, last = step);
    FASTRBM_UNROLL
    for (int i = 0; i < 16; ++i) {
      peaks[i / 8] = larger(peaks[i / 8], int(__float_as_uint(weights[i]) & 0x7FFFFFFF));
    }
  }
  over_columns(peaks, scratch, larger);

  float peak[2], grid[2];
  double density[2];
  FASTRBM_UNROLL
  for (int half = 0; half < 2; ++half) {
    peak[half] = __uint_as_float(peaks[half]);
    grid[half] = peak[half] * (1 / kMostSteps);
    density[half] = peak[half] >= kLeastPeak && is_finite(peak[half]) ? 1 / double(grid[half]) : 0;
  }
  const float reach = 2 * __fsqrt_rn(float(inputs));
  // Backwards, as the last step is still in registers.
  for (int step = last; step >= 0; step -= warps) {
    if (step < last) read_step(weights, columns, step);
    Fragment planes[kPlanes] = {};
    FASTRBM_UNROLL
    for (int i = 0; i < 16; ++i) {
      const float weight = weights[i];
      surplus[i / 8] += weight == 0 ? 0 : fabsf(weight) * reach >= peak[i / 8] ? 1 : -1;
      // The first offset rounds to an integer, and the second makes each byte its digit plus 128.
      const int level = __double2loint(weight * density[i / 8] + (0x1.8p52 + 0x808080));
      const uint32_t digits = uint32_t(level) ^ 0x808080u;
      FASTRBM_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        planes[plane].pairs[i / 4] |= (digits >> 8 * (kPlanes - 1 - plane) & 0xFF) << i % 4 * 8;
      }
    }
    FASTRBM_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
      out[(int64_t(step) * kPlanes + plane) * kWarp] = planes[plane];
    }
  }
  over_columns(surplus, scratch + warps * 16, [](int x, int y) { return x + y; });
  if (threadIdx.x >= kWarp || threadIdx.x % 4 != 0) return;
  FASTRBM_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int g = threadIdx.x / 4;
    const bool fits =
        peaks[half] == 0 || (density[half] > 0 && (surplus[half] >= 0 || peak[half] <= safe_peak));
    steps[g / 2].of[2 * half + g % 2] = fits ? grid[half] : -1.0f;
  }
}

// A block takes a tile. blockIdx.y names its link: twice the layer, plus the side, less one.
__global__ void __launch_bounds__(kPackingWarps* kWarp)
    pack_weights(const __grid_constant__ Problem problem) {
  const int index = (blockIdx.y + 1) / 2, side = (blockIdx.y + 1) % 2, tile = blockIdx.x;
  if (tile >= problem.layers[index].tiles) return;
  const Link& link = problem.layers[index].links[side];
  const Layer& source = problem.layers[index - 1 + 2 * side];
  const Columns columns(problem, index, side, tile);
  Fragment* out = packed_weights(problem, link, tile) + threadIdx.x % kWarp;
  if (source.sends_bits) {
    const float safe_peak = problem.layers[index].sends_bits ? kSafePeak : 0;
    return pack_planes(columns, source.units, link.depth, safe_peak, out,
                       steps_of(problem, index, side, tile));
  }
  for (int chunk = threadIdx.x / kWarp; chunk < link.depth; chunk += blockDim.x / kWarp) {
    Fragment terms[3];
    columns.split(terms, chunk);
    FASTRBM_UNROLL
    for (int i = 0; i < 3; ++i) {
      if (i < link.width) out[(int64_t(chunk) * link.width + i) * kWarp] = terms[i];
    }
  }
}

}  // namespace

void pack(const Plan& plan, const Problem& problem, void* stream) {
  int tiles = 0;
  for (int i = 0; i < problem.n_layers; ++i) tiles = std::max(tiles, problem.layers[i].tiles);
  const int warps = int(std::min<int64_t>(divide_up(tiles, 2), kPackingWarps));
  const int scratch_bytes = 2 * warps * 16 * int(sizeof(int));
  const Shape shape = {dim3(unsigned(tiles), 2 * (problem.n_layers - 1)), warps * kWarp,
                       scratch_bytes};
  launch(pack_weights, plan.device, shape, stream, problem);
}

}  // namespace fastrbm::cuda
