// The parts of a sweep. A team of blocks owns 16 chains, whose states never leave its shared
// memory. Each block updates its own tiles of a layer, keeps as many of their weights on chip as
// fit, and hands the results to the rest of its team.
#pragma once

#include "cuda/products.h"
#include "cuda/step.h"

namespace fastrbm::cuda {

// Waits for the team, and for any others in its cluster.
__device__ __forceinline__ void sync_team(const Problem& problem) {
  if (problem.cluster > 1) {
    sync_cluster();
  } else {
    __syncthreads();
  }
}

// A tile of a layer, and how many of its block's own come before it.
struct Tile {
  int layer, number, in_block;
};

// Calls visit(tile) for this warp's tiles of the layers `lowest`, `lowest + 2` and so on.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Problem& problem, const Worker& worker,
                                              int lowest, Visit visit) {
  for (int index = lowest; index < problem.n_layers; index += 2) {
    for (int i = worker.warp; i * problem.team + worker.rank < problem.layers[index].tiles;
         i += worker.warps) {
      visit(Tile{index, i * problem.team + worker.rank, i});
    }
  }
}

// Calls visit(value, its place) for a lane's share of a tile that is kept in global memory.
template <class Visit>
__device__ __forceinline__ void for_each_kept(Values& values, float* kept, const Problem& problem,
                                              const Worker& worker, Tile tile, Visit visit) {
  const int64_t number = int64_t(blockIdx.x / problem.team) * problem.tiles +
                         problem.layers[tile.layer].first_tile + tile.number;
  float* own = kept + number * 8 * kWarp + worker.lane;
  FASTRBM_UNROLL
  for (int i = 0; i < 8; ++i) visit(values[i / 4][i % 4], own[i * kWarp]);
}

// The tiles whose message may change from step to step. Each four tiles interleave 64 units.
template <Mode kMode>
__device__ __forceinline__ Span free_tiles(const Layer& layer) {
  if (kMode != Mode::kMeanField) return {0, layer.tiles};
  const Span units = free_columns(layer, layer.units);
  if (units.begin == units.end) return {layer.tiles, layer.tiles};
  const int end = (units.end + 63) / 64 * 4;
  return {units.begin / 64 * 4, end < layer.tiles ? end : layer.tiles};
}

// The first of a neighbour's tiles whose weights are cached. Those that each step reads come first.
template <Mode kMode>
__device__ __forceinline__ int first_cached(const Layer& source, const Link& link) {
  if (kMode != Mode::kMeanField) return 0;
  const int wanted = free_tiles<kMode>(source).begin, last = source.tiles - link.cached_depth;
  return wanted < last ? wanted : last;
}

// A lane's place in the cached weights from one side into a tile.
__device__ __forceinline__ Fragment* cached_weights(const Problem& problem, Tile tile, int side,
                                                    int lane) {
  const Link& link = problem.layers[tile.layer].links[side];
  return shared_memory() + link.cache_offset +
         tile.in_block * link.cached_depth * problem.weight_terms * kWarp + lane;
}

// Each lane copies just what it will read itself.
template <Mode kMode>
__device__ __forceinline__ void fill_cache(const Problem& problem, const Worker& worker) {
  for (int i = 0; i < 4; ++i) {
    const int lowest = i / 2, side = i % 2;
    for_each_tile(problem, worker, lowest, [&](Tile tile) {
      const Link& link = problem.layers[tile.layer].links[side];
      if (link.offset < 0) return;
      const int skipped = first_cached<kMode>(problem.layers[tile.layer - 1 + 2 * side], link);
      const Fragment* from = packed_weights(problem, tile.layer, side, tile.number, worker.lane) +
                             skipped * problem.weight_terms * kWarp;
      Fragment* to = cached_weights(problem, tile, side, worker.lane);
      for (int j = 0; j < link.cached_depth * problem.weight_terms; ++j) {
        to[j * kWarp] = from[j * kWarp];
      }
    });
  }
  // A block's shared memory may be written only once that block is running.
  if (problem.team > 1) sync_cluster();
}

// Adds one part of a tile's fields, as tile.h numbers them.
template <Mode kMode>
__device__ __forceinline__ void add_part(Fields& fields, const Problem& problem,
                                         const Worker& worker, const Step& step, Tile tile,
                                         int part) {
  const int side = side_of(part), source = tile.layer - 1 + 2 * side;
  const Link& link = problem.layers[tile.layer].links[side];
  if (link.offset < 0) return;
  const Layer& from = problem.layers[source];
  const Span tiles = span_of(part, free_tiles<kMode>(from), from.tiles);
  const Fragment* weights = packed_weights(problem, tile.layer, side, tile.number, worker.lane);
  if (step.first && tile.layer % 2 == 1) {
    // A start may hold probabilities, for whose lower terms shared memory has no room.
    const auto sent = [&](const auto& row, Site site) {
      const float scale = kMode == Mode::kAnneal ? row.at(site.unit, step.before[site.chain]).scale
                                                 : row.scale(site.unit);
      return scale * row.start(site.unit, true);
    };
    if (from.gaussian()) {
      add_given<true>(fields, source, tiles, weights, problem, worker, sent);
    } else {
      add_given<false>(fields, source, tiles, weights, problem, worker, sent);
    }
    return;
  }
  const int terms = from.message_terms, skipped = first_cached<kMode>(from, link);
  const int cached_end = part < kHeldParts ? tiles.begin : skipped + link.cached_depth;
  const int split = kMode == Mode::kMeanField && tiles.end < cached_end ? tiles.end : cached_end;
  const Fragment* message = shared_memory() + from.message_offset + worker.lane;
  add_message(fields, message + skipped * terms * kWarp, terms,
              cached_weights(problem, tile, side, worker.lane), tiles.begin - skipped,
              split - skipped, problem);
  add_message(fields, message, terms, weights, split, tiles.end, problem);
}

// Sets `values` to the tile's fields.
template <Mode kMode>
__device__ __forceinline__ void gather(Values& values, const Problem& problem, const Worker& worker,
                                       const Step& step, Tile tile) {
  Fields fields;
  for (int side = 0; side < 2; ++side) {
    add_part<kMode>(fields, problem, worker, step, tile, kHeldParts + side);
  }
  fields.copy_to(values);
}

// The same in mean field, where a launch sums over the neighbours' held ends once, into `kept`.
__device__ __forceinline__ void gather_means(Values& values, float* kept, const Problem& problem,
                                             const Worker& worker, const Step& step, Tile tile) {
  const bool keeps =
      (tile.layer > 0 && problem.layers[tile.layer - 1].held_ends) ||
      (tile.layer + 1 < problem.n_layers && problem.layers[tile.layer + 1].held_ends);
  Fields fields;
// One copy of the products serves all the parts, which saves registers.
#pragma unroll 1
  for (int part = keeps && step.first ? 0 : kHeldParts; part < kParts; ++part) {
    add_part<Mode::kMeanField>(fields, problem, worker, step, tile, part);
    if (part != kHeldParts - 1) continue;
    fields.copy_to(values);
    for_each_kept(values, kept, problem, worker, tile, [](float x, float& sum) { sum = x; });
    fields = {};
  }
  fields.copy_to(values);
  if (keeps)
    for_each_kept(values, kept, problem, worker, tile, [](float& x, float sum) { x += sum; });
}

__device__ __forceinline__ void send(const Problem& problem, const Worker& worker, Tile tile,
                                     Values& message) {
  const Layer& layer = problem.layers[tile.layer];
  Fragment* to = shared_memory() + layer.message_offset + tile.number * layer.message_terms * kWarp;
  for (int term = 0; term < layer.message_terms; ++term) {
    const Fragment fragment = take_term(message);
    Fragment* own = to + term * kWarp + worker.lane;
    *own = fragment;
    for (int i = 1; i < problem.team; ++i) {
      *in_block(own, worker.leader + (worker.rank + i) % problem.team) = fragment;
    }
  }
}

template <Mode kMode, bool kGaussian>
__device__ __forceinline__ void update_units(Values& values, const Problem& problem,
                                             const Worker& worker, const Step& step, Tile tile,
                                             double (&gains)[2]) {
  Values noise = {}, message;
  if (kMode != Mode::kMeanField) {
    fill_noise(noise, key_at(step.key, 0, tile.layer), worker, tile.number, kGaussian);
  }
  for_each_site<kGaussian>(
      problem, tile.layer, worker, tile.number, [&](const auto& row, Site site) {
        float& value = values[site.chain][site.word];
        const Outcome outcome =
            advance<kMode>(row, site, step, value, noise[site.chain][site.word]);
        value = site.real ? outcome.x : 0.0f;
        message[site.chain][site.word] = site.real ? outcome.scale * outcome.x : 0.0f;
        if (kMode == Mode::kAnneal) gains[site.chain] += site.real ? outcome.gain : 0.0f;
      });
  if (!step.final_half) send(problem, worker, tile, message);
}

// Turns a tile's fields into its new state, and sends that to the team.
template <Mode kMode>
__device__ __forceinline__ void update(Values& values, const Problem& problem, const Worker& worker,
                                       const Step& step, Tile tile, double (&gains)[2]) {
  if (problem.layers[tile.layer].gaussian()) {
    update_units<kMode, true>(values, problem, worker, step, tile, gains);
  } else {
    update_units<kMode, false>(values, problem, worker, step, tile, gains);
  }
}

__device__ __forceinline__ void write_state(const Values& values, const Problem& problem,
                                            const Worker& worker, Tile tile) {
  for_each_site<false>(problem, tile.layer, worker, tile.number, [&](const auto&, Site site) {
    const float x = values[site.chain][site.word];
    require(is_finite(x), 0.0f, problem, Fault::kResult, 0);
    write(problem.layers[tile.layer], worker, site, x);
  });
}

}  // namespace fastrbm::cuda
