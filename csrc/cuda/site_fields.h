// The fields of a model with a categorical layer. A thread sums those of one unit for a group of
// rows, in float32, and neighbouring threads read neighbouring weights.
#pragma once

#include "cuda/site_plan.h"
#include "cuda/tile.h"

namespace fastrbm::cuda {

// The picks of a site whose index is bad, and of one that sends probabilities.
constexpr int kSpoilt = -1, kSpread = -2;

// A block's rows and its scratch.
struct Block {
  const Problem& problem;
  const Sites& sites;

  __device__ __forceinline__ int rows() const {
    const int rest = problem.rows - int(blockIdx.x) * sites.block_rows;
    return rest < sites.block_rows ? rest : sites.block_rows;
  }

  __device__ __forceinline__ int groups() const { return (rows() + kGroup - 1) / kGroup; }

  // Rows are dealt out a ladder at a time.
  __device__ __forceinline__ uint32_t row(int place) const {
    const uint32_t dealt = blockIdx.x * sites.block_rows + place;
    return dealt % problem.rungs * problem.chains + dealt / problem.rungs;
  }

  __device__ __forceinline__ Quad<float>* quads(int64_t offset, int group, int width) const {
    return sites.scratch + blockIdx.x * sites.block_quads + offset + group * width;
  }

  __device__ __forceinline__ Quad<float>* fields(int index, int group) const {
    return quads(sites.layers[index].fields, group, problem.layers[index].units);
  }

  __device__ __forceinline__ Quad<float>* values(int index, int group) const {
    return quads(sites.layers[index].values, group, problem.layers[index].units);
  }

  __device__ __forceinline__ Quad<float>* settled(int index, int group) const {
    return quads(sites.layers[index].settled, group, problem.layers[index].units);
  }

  __device__ __forceinline__ Quad<int>* picks(int index, int group) const {
    const SiteLayer& layer = sites.layers[index];
    return reinterpret_cast<Quad<int>*>(quads(layer.picks, group, layer.columns));
  }

  __device__ __forceinline__ Span free(int index) const {
    return free_columns(problem.layers[index], sites.layers[index].columns);
  }
};

// The weights from each of a neighbour's units into one unit.
struct Incoming {
  const float* weights;
  int stride;

  __device__ __forceinline__ float from(int unit) const {
    return __ldg(weights + int64_t(unit) * stride);
  }
};

__device__ __forceinline__ void add_products(Quad<float>& sums, const Quad<float>* values,
                                             Incoming incoming, Span units) {
#pragma unroll 8
  for (int unit = units.begin; unit < units.end; ++unit) {
    const Quad<float> sent = values[unit];
    const float weight = incoming.from(unit);
    FASTRBM_UNROLL
    for (int r = 0; r < kGroup; ++r) sums.rows[r] = fmaf(sent.rows[r], weight, sums.rows[r]);
  }
}

__device__ __forceinline__ void add_picked(Quad<float>& sums, const Quad<int>* picks,
                                           Incoming incoming, Span sites) {
#pragma unroll 4
  for (int site = sites.begin; site < sites.end; ++site) {
    const Quad<int> picked = picks[site];
    FASTRBM_UNROLL
    for (int r = 0; r < kGroup; ++r) {
      const int unit = picked.rows[r];
      const float otherwise = unit == kSpoilt ? NAN : 0.0f;
      sums.rows[r] += unit >= 0 ? incoming.from(unit) : otherwise;
    }
  }
}

__device__ __forceinline__ bool any_spreads(const Quad<int> picked) {
  bool any = false;
  FASTRBM_UNROLL
  for (int r = 0; r < kGroup; ++r) any |= picked.rows[r] == kSpread;
  return any;
}

// Adds what some columns of layer `source` send. In mean field, a site with a pick has values of 0.
__device__ __forceinline__ void add_columns(Quad<float>& sums, const Block& block, int source,
                                            int group, Incoming incoming, Span columns,
                                            bool mean_field) {
  const int categories = block.sites.layers[source].categories;
  if (categories == 1) return add_products(sums, block.values(source, group), incoming, columns);
  const Quad<int>* picks = block.picks(source, group);
  add_picked(sums, picks, incoming, columns);
  if (!mean_field) return;
  for (int site = columns.begin; site < columns.end;) {
    const int first = site;
    while (site < columns.end && any_spreads(picks[site])) ++site;
    add_products(sums, block.values(source, group), incoming,
                 {first * categories, site * categories});
    ++site;
  }
}

// Finds the fields between a layer's held ends. The `first` step of mean field also sums over the
// neighbours' held ends, for all the steps.
__device__ __forceinline__ void find_fields(const Block& block, int index, bool mean_field,
                                            bool first) {
  const SiteLayer& layer = block.sites.layers[index];
  const Span free = block.free(index);
  const int width = (free.end - free.begin) * layer.categories, count = block.groups() * width;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int group = i / width, unit = free.begin * layer.categories + i % width;
    Quad<float> sums = {};
    if (mean_field && !first) sums = block.settled(index, group)[unit];
#pragma unroll 1
    for (int part = mean_field && first ? 0 : kHeldParts; part < kParts; ++part) {
      const int side = side_of(part), source = index - 1 + 2 * side;
      if (layer.weights[side]) {
        const Incoming incoming = {layer.weights[side] + unit, block.problem.layers[index].units};
        const Span columns = span_of(part, block.free(source), block.sites.layers[source].columns);
        add_columns(sums, block, source, group, incoming, columns, mean_field);
      }
      if (part == kHeldParts - 1) block.settled(index, group)[unit] = sums;
    }
    block.fields(index, group)[unit] = sums;
  }
}

}  // namespace fastrbm::cuda
