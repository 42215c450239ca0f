// A categorical layer's indices, and their way to its neighbours: one unit of each site is on, so a
// list of the units that are on, or have changed, gathers one row of the weights for each.
#pragma once

#include "cpu/simd/patch.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

FASTRBM_INLINE int sites_in(const Patch& patch) {
  return int(smaller(kTile, patch.layer->sites() - patch.tile * kTile));
}

// One row of the caller's indices in a patch of sites.
struct GivenIndices {
  const int64_t* from;
  int64_t stride;

  FASTRBM_INLINE GivenIndices(const Patch& patch, int64_t row)
      : from(patch.layer->indices.row(row) + patch.tile * kTile * patch.layer->indices.unit_stride),
        stride(patch.layer->indices.unit_stride) {}
  FASTRBM_INLINE int64_t operator[](int site) const { return from[site * stride]; }
};

template <class Indices>
FASTRBM_INLINE void send_indices(const Patch& patch, const Sinks sinks, int64_t row,
                                 const Indices& indices) {
  const int64_t categories = patch.layer->categories, count = sites_in(patch);
  const int64_t tiles = (count * categories + kTile - 1) / kTile;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t at = tile * sinks.rows + row;
    if (sinks.bits) sinks.bits[at] = 0;
    for (int v = 0; sinks.values && v < kVectors; ++v)
      write(sinks.values + at * kTile + v * kLanes, Floats{});
  }
  for (int site = 0; site < count; ++site) {
    const uint64_t unit = site * categories + indices[site], at = unit / kTile * sinks.rows + row;
    if (sinks.bits) sinks.bits[at] |= uint64_t(1) << unit % kTile;
    if (sinks.values) sinks.values[at * kTile + unit % kTile] = 1;
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
