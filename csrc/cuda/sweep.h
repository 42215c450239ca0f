// The parts of a sweep. A team of blocks owns 16 chains, whose states never leave its shared
// memory. Each block updates its own tiles of a layer, keeps as many of their weights on chip as
// fit, and hands the results to the rest of its team.
#pragma once

#include "cuda/products.h"

namespace fastrbm::cuda {

enum class Mode { kGibbs, kMeanField, kAnneal };

struct Step {
  Key key;
  float before[2], after[2];  // each chain's inverse temperatures
  bool first;
  bool final_half = false;  // whose messages nothing reads
};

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

// A lane's place in the cached weights from one side into a tile.
__device__ __forceinline__ Fragment* cached_weights(const Problem& problem, Tile tile, int side,
                                                    int lane) {
  const Link& link = problem.layers[tile.layer].links[side];
  return shared_memory() + link.cache_offset +
         tile.in_block * link.cached_depth * problem.weight_terms * kWarp + lane;
}

// Each lane copies just what it will read itself.
__device__ __forceinline__ void fill_cache(const Problem& problem, const Worker& worker) {
  for (int i = 0; i < 4; ++i) {
    const int lowest = i / 2, side = i % 2;
    for_each_tile(problem, worker, lowest, [&](Tile tile) {
      const Link& link = problem.layers[tile.layer].links[side];
      if (link.offset < 0) return;
      const Fragment* from = packed_weights(problem, tile.layer, side, tile.number, worker.lane);
      Fragment* to = cached_weights(problem, tile, side, worker.lane);
      for (int j = 0; j < link.cached_depth * problem.weight_terms; ++j) {
        to[j * kWarp] = from[j * kWarp];
      }
    });
  }
  // A block's shared memory may be written only once that block is running.
  if (problem.team > 1) sync_cluster();
}

// Sets `values` to the tile's fields.
template <Mode kMode>
__device__ __forceinline__ void gather(Values& values, const Problem& problem, const Worker& worker,
                                       const Step& step, Tile tile) {
  Fields fields;
  for (int side = 0; side < 2; ++side) {
    const Link& link = problem.layers[tile.layer].links[side];
    if (link.offset < 0) continue;
    const int source = tile.layer - 1 + 2 * side;
    const Fragment* weights = packed_weights(problem, tile.layer, side, tile.number, worker.lane);
    if (step.first && tile.layer % 2 == 1) {
      // A start may hold probabilities, for whose lower terms shared memory has no room.
      const auto sent = [&](const auto& row, Site site) {
        const float scale = kMode == Mode::kAnneal
                                ? row.at(site.unit, step.before[site.chain]).scale
                                : row.scale(site.unit);
        return scale * row.start(site.unit, true);
      };
      if (problem.layers[source].gaussian()) {
        add_given<true>(fields, source, weights, problem, worker, sent);
      } else {
        add_given<false>(fields, source, weights, problem, worker, sent);
      }
      continue;
    }
    const Layer& from = problem.layers[source];
    const Fragment* message = shared_memory() + from.message_offset + worker.lane;
    const Fragment* cached = cached_weights(problem, tile, side, worker.lane);
    add_message(fields, message, from.message_terms, cached, 0, link.cached_depth, problem);
    add_message(fields, message, from.message_terms, weights, link.cached_depth, from.tiles,
                problem);
  }
  FASTRBM_UNROLL
  for (int i = 0; i < 8; ++i) values[i / 4][i % 4] = fields.at(i / 4, i % 4);
}

// A unit and its tilt at both of a step's inverse temperatures.
template <bool kGaussian>
struct Move {
  Unit before, after;
  float old_tilt, new_tilt;

  __device__ __forceinline__ Move(const Row<kGaussian>& row, Site site, const Step& step,
                                  float field)
      : before(row.at(site.unit, step.before[site.chain])),
        after(row.at(site.unit, step.after[site.chain])),
        old_tilt(step.before[site.chain] * (before.scale * field)),
        new_tilt(step.after[site.chain] * (after.scale * field)) {}

  // The change of log-mass. A free unit of an even layer is summed out, and its `x` is not used.
  __device__ __forceinline__ float gain(float x, bool held, bool odd) const {
    const float change = potential(before, x, kGaussian) - potential(after, x, kGaussian);
    if (odd) return change;
    const float summed_out =
        log_partition(after, new_tilt, kGaussian) - log_partition(before, old_tilt, kGaussian);
    return held ? change + (new_tilt - old_tilt) * x : summed_out;
  }
};

struct Outcome {
  float x, scale, gain;  // the new value, its scale in the next half-sweep, the change of log-mass
};

template <Mode kMode, bool kGaussian>
__device__ __forceinline__ Outcome advance(const Row<kGaussian>& row, Site site, const Step& step,
                                           float field, float noise) {
  const bool held = row.held(site.unit), odd = row.odd();
  const float given = row.start(site.unit, held);
  if constexpr (kMode == Mode::kAnneal) {
    const Move<kGaussian> move(row, site, step, field);
    const Unit now = {odd ? move.before.mean : move.after.mean,
                      odd ? move.before.variance : move.after.variance, 1.0f};
    const float drawn = draw(now, odd ? move.old_tilt : move.new_tilt, noise, kGaussian);
    const float x = held ? given : drawn;
    return {x, move.after.scale, move.gain(x, held, odd)};
  } else {
    const Unit own = row.own(site.unit);
    const float x = kMode == Mode::kMeanField ? expectation(own, own.scale * field, kGaussian)
                                              : draw(own, own.scale * field, noise, kGaussian);
    return {held ? given : x, own.scale, 0.0f};
  }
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

__device__ __forceinline__ float read_beta(const Problem& problem, const float* beta) {
  const float value = __ldg(beta);
  return require(value >= 0.0f && value <= 1.0f, value, problem, Fault::kBetas, 0);
}

}  // namespace fastrbm::cuda
