// The inverse of an autoregressive step in one launch, with the arithmetic of one pass.
//
// Fixing column d - 1 completes the hidden units of that degree in every layer, and those complete
// the shift and the gate of column d. So a block first sorts each layer by degree, after which a
// unit sees a prefix of the layer below, and a masked weight is never read. Then each warp takes a
// row, whose units stay in shared memory, and waits for no other. The steps are too many and too
// small for the tensor cores: the lanes divide each sum.
#include <algorithm>

#include "cuda/hardware.h"
#include "cuda/inverse.h"
#include "cuda/launch.h"

namespace fastrbm::cuda {
namespace {

// A block has a row for each of its processor's schedulers, as they share the weights through L1.
constexpr int kFewestRows = 4, kMostRows = 16;
constexpr int kFewestWarps = 8;  // Those without a row only help to sort.
constexpr int kAhead = 8;        // Weights that a lane asks for at once, to hide the latency of L2

// A hidden layer has three tables of these:
//   order[i]  is the unit with the i-th least degree. Its values are kept in that order.
//   reach[i]  is the number of units below that this unit sees.
//   ready[d]  is the number of units with a degree below d.
using Index = uint16_t;

struct Tables {
  Index* all;

  __device__ __forceinline__ int unit(const MadeLayer& layer, int i) const {
    return layer.degrees ? all[layer.order + i] : i;
  }

  __device__ __forceinline__ int ready(const MadeLayer& layer, int d) const {
    return layer.degrees ? all[layer.ready + d] : d;
  }

  __device__ __forceinline__ int64_t degree(const MadeLayer& layer, int i) const {
    return layer.degrees ? layer.degrees[unit(layer, i)] : i;
  }

  // The number of a sorted layer's units whose degree is `most` or less.
  __device__ __forceinline__ Index count(const MadeLayer& layer, int64_t most) const {
    int low = 0, high = layer.units;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (degree(layer, middle) <= most) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return Index(low);
  }
};

__device__ __forceinline__ void fill_tables(const Made& made, Tables tables) {
  for (int index = 1; index < made.n_layers; ++index) {
    const MadeLayer& layer = made.layers[index];
    for (int unit = threadIdx.x; unit < layer.units; unit += blockDim.x) {
      const int64_t own = layer.degrees[unit];
      int rank = 0;
      for (int i = 0; i < unit; ++i) rank += __ldg(layer.degrees + i) <= own;
      for (int i = unit; i < layer.units; ++i) rank += __ldg(layer.degrees + i) < own;
      tables.all[layer.order + rank] = Index(unit);
    }
  }
  __syncthreads();
  for (int index = 1; index < made.n_layers; ++index) {
    const MadeLayer& layer = made.layers[index];
    for (int i = threadIdx.x; i < layer.units; i += blockDim.x) {
      tables.all[layer.reach + i] = tables.count(made.layers[index - 1], tables.degree(layer, i));
    }
    for (int d = threadIdx.x; d < made.layers[0].units; d += blockDim.x) {
      tables.all[layer.ready + d] = tables.count(layer, d - 1);
    }
  }
  __syncthreads();
}

__device__ __forceinline__ float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

__device__ __forceinline__ float activate(float x, Activation activation) {
  if (activation == Activation::kRelu) return x < 0.0f ? 0.0f : x;
  if (activation == Activation::kTanh) return tanhf(x);
  if (activation == Activation::kSigmoid) return sigmoid(x);
  if (activation == Activation::kElu) return x < 0.0f ? expm1f(x) : x;
  return x;
}

// Gives every lane the fields of two units above `below`. The second sees no less than the first.
__device__ __forceinline__ void find_fields(float (&fields)[2], const MadeLayer& below,
                                            Tables tables, const float* row, const int (&units)[2],
                                            const int (&reach)[2]) {
  const int lane = threadIdx.x % kWarp;
  const float* weights[2];
  FASTRBM_UNROLL
  for (int j = 0; j < 2; ++j) {
    weights[j] = below.weight.data + units[j] * below.weight.row_stride;
    fields[j] = lane ? 0.0f : __ldg(below.bias.data + units[j] * below.bias.unit_stride);
  }
  for (int first = lane; first < reach[1]; first += kAhead * kWarp) {
    float values[kAhead], factors[kAhead][2];
    FASTRBM_UNROLL
    for (int k = 0; k < kAhead; ++k) {
      const int i = first + k * kWarp;
      const int64_t offset = i < reach[1] ? tables.unit(below, i) * below.weight.unit_stride : 0;
      values[k] = i < reach[1] ? row[below.values + i] : 0.0f;
      FASTRBM_UNROLL
      for (int j = 0; j < 2; ++j) factors[k][j] = i < reach[j] ? __ldg(weights[j] + offset) : 0.0f;
    }
    FASTRBM_UNROLL
    for (int k = 0; k < kAhead; ++k) {
      FASTRBM_UNROLL
      for (int j = 0; j < 2; ++j) fields[j] = fmaf(factors[k][j], values[k], fields[j]);
    }
  }
  FASTRBM_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    FASTRBM_UNROLL
    for (int j = 0; j < 2; ++j) fields[j] += __shfl_xor_sync(0xFFFFFFFF, fields[j], distance);
  }
}

// Finds the units of hidden layer `index` that column d is the first to need.
__device__ __forceinline__ void complete_units(const Made& made, int index, int d, Tables tables,
                                               float* row) {
  const MadeLayer& layer = made.layers[index];
  const int lane = threadIdx.x % kWarp, end = tables.ready(layer, d);
  for (int i = d ? tables.ready(layer, d - 1) : 0; i < end; i += 2) {
    const int next = i + 1 < end ? i + 1 : i;
    const int units[2] = {tables.unit(layer, i), tables.unit(layer, next)};
    const int reach[2] = {tables.all[layer.reach + i], tables.all[layer.reach + next]};
    float fields[2];
    find_fields(fields, made.layers[index - 1], tables, row, units, reach);
    if (i + lane <= next) {
      row[layer.values + i + lane] = activate(lane ? fields[1] : fields[0], made.activation);
    }
  }
  __syncwarp();
}

__global__ void __launch_bounds__(kMostRows* kWarp, 1)
    invert_made(const __grid_constant__ Made made) {
  float* const values = reinterpret_cast<float*>(shared_memory());
  const Tables tables = {reinterpret_cast<Index*>(values + made.block_rows * made.row_values)};
  fill_tables(made, tables);

  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int64_t number = int64_t(blockIdx.x) * made.block_rows + warp;
  if (warp >= made.block_rows || number >= made.rows) return;
  // The columns come first. Each holds its y until its x replaces that.
  float* const row = values + warp * made.row_values;
  const int columns = made.layers[0].units;
  const float* y = made.y.row(uint32_t(number));
  const float* held = made.held.data ? made.held.row(uint32_t(number)) : nullptr;
  for (int d = lane; d < columns; d += kWarp) row[d] = y[d * made.y.unit_stride];
  __syncwarp();

  const MadeLayer& top = made.layers[made.n_layers - 1];
  for (int d = 0; d < columns; ++d) {
    for (int index = 1; index < made.n_layers; ++index) complete_units(made, index, d, tables, row);
    const int known = tables.ready(top, d), units[2] = {2 * d, 2 * d + 1};
    const int reach[2] = {known, known};
    float fields[2];
    find_fields(fields, top, tables, row, units, reach);
    const bool is_held = held && held[d * made.held.unit_stride] != 0;
    if (lane == 0 && !is_held)
      row[d] = row[d] * sigmoid(fields[1]) + fields[0] * sigmoid(-fields[1]);
    __syncwarp();  // The next column reads this one.
  }
  for (int d = lane; d < columns; d += kWarp) made.x[number * columns + d] = row[d];
}

}  // namespace

InversePlan::InversePlan(int device, int rows, const std::vector<int>& sizes) : device(device) {
  if (rows < 1 || sizes.empty() || *std::min_element(sizes.begin(), sizes.end()) < 1) {
    throw std::invalid_argument("the sizes of a plan do not fit together");
  }
  if (sizes.size() > size_t(kMostMadeLayers) ||
      *std::max_element(sizes.begin(), sizes.end()) > UINT16_MAX) {
    return;
  }
  made.rows = rows;
  made.n_layers = int(sizes.size());
  int indices = 0;
  for (int i = 0; i < made.n_layers; ++i) {
    MadeLayer& layer = made.layers[i];
    layer.units = sizes[i];
    layer.values = made.row_values;
    made.row_values += layer.units;
    if (i == 0) continue;
    layer.order = indices;
    layer.reach = layer.order + layer.units;
    layer.ready = layer.reach + layer.units;
    indices = layer.ready + sizes[0];
  }
  const int table_bytes = indices * sizeof(Index), row_bytes = made.row_values * sizeof(float);
  most_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  const int even_share = (rows - 1) / attribute(cudaDevAttrMultiProcessorCount, device) + 1;
  made.block_rows = std::min({rows, std::clamp(even_share, kFewestRows, kMostRows),
                              (most_shared_bytes - table_bytes) / row_bytes});
  shared_bytes = made.block_rows * row_bytes + table_bytes;
  fits = made.block_rows > 0;
}

void invert(const InversePlan& plan, const Made& made, void* stream) {
  const Shape shape = {dim3(unsigned((made.rows - 1) / made.block_rows + 1)),
                       std::max(made.block_rows, kFewestWarps) * kWarp, plan.shared_bytes,
                       plan.most_shared_bytes};
  launch(invert_made, plan.device, shape, stream, made);
}

}  // namespace fastrbm::cuda
