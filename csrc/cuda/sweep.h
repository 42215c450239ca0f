// The parts of a sweep. A team of blocks owns some groups of 16 chains, whose states never leave
// its shared memory. Each block updates its own tiles of a layer, keeps as many of their weights on
// chip as fit, and hands the results to the rest of its team.
#pragma once

#include "cuda/planes.h"
#include "cuda/step.h"
#include "cuda/team.h"

namespace fastrbm::cuda {

template <Mode kMode, Scope kScope>
struct Sweeper {
  static constexpr bool kPlain = kScope == Scope::kPlain;

  const Problem& problem;
  Worker worker;
  Team team;

  __device__ __forceinline__ explicit Sweeper(const Problem& given)
      : problem(given), worker(fill_cache(given)), team(given, worker) {}

  // Checks the even layers' start, and sends it.
  __device__ __forceinline__ void start(const Step& step) {
    for_each_tile(problem, worker, 0, [&](Tile tile) {
      const float off = 1.0f - problem.layers[tile.layer].gap;
      Values message;
      bool whole = true;
      for_each_unit<kScope>(
          problem, tile.layer, worker, tile.number, [&](const auto& row, Site site) {
            const float scale = kMode == Mode::kAnneal
                                    ? row.at(site.unit, step.before[site.chain]).scale
                                    : row.scale(site.unit);
            const float x = scale * row.start(site.unit, true);
            message[site.chain][site.word] = site.real ? x : 0.0f;
            whole &= x == 1.0f || x == off;
          });
      if (sends_bits(tile.layer) && !whole) team.raise(team.header().fractional);
      send(tile, message);
    });
  }

  // Ends the setting up, after any `start`.
  __device__ __forceinline__ void begin() {
    finish_copies();
    team.sync();
    // Mean field sends only the tiles that change.
    if (kMode != Mode::kMeanField) team.use_mail();
  }

  __device__ __forceinline__ void draw_noise(Values& noise, const Step& step, Tile tile) const {
    const bool normal = !kPlain && problem.layers[tile.layer].takes_normals;
    fill_noise(noise, key_at(step.key, 0, tile.layer), worker, tile.number, normal);
    // It needs nothing from the team, so it fills the wait for the messages.
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) pin(noise[i / 4][i % 4]);
  }

  // Sets `values` to the tile's fields.
  __device__ __forceinline__ void gather(Values& values, const Step& step, Tile tile) {
    clear(values);
    const int sides = tile.layer + 1 < problem.n_layers ? 2 : 1;
#pragma unroll 1
    for (int side = tile.layer == 0; side < sides; ++side) {
      if (sends_bits(tile.layer - 1 + 2 * side)) {
        add_bits(values, step, tile, side);
      } else {
        team.receive(1 - tile.layer % 2);
        add_reals(values, tile, kHeldParts + side);
      }
    }
  }

  // The same in mean field, where a launch sums over the neighbours' held ends once, into `kept`.
  __device__ __forceinline__ void gather_means(Values& values, float* kept, const Step& step,
                                               Tile tile) const {
    const bool keeps =
        (tile.layer > 0 && problem.layers[tile.layer - 1].held_ends) ||
        (tile.layer + 1 < problem.n_layers && problem.layers[tile.layer + 1].held_ends);
    clear(values);
    if (keeps && !step.first) fetch(values, kept, tile);
#pragma unroll 1
    for (int part = keeps && step.first ? 0 : kHeldParts; part < kParts; ++part) {
      add_reals(values, tile, part);
      if (part == kHeldParts - 1) keep(values, kept, tile);
    }
  }

  // Calls visit(row, site) for each of a lane's eight values.
  template <class Visit>
  __device__ __forceinline__ void for_each_value(Tile tile, Visit visit) const {
    if constexpr (kPlain) {
      const Layer& layer = problem.layers[tile.layer];
      const int q = worker.lane % 4, stride = problem.table_lines > kStepLines + 2 ? 2 * 4 : 0;
      const Words* pairs = table(problem, layer, tile.in_block) + 4 * kStepLines + q;
      FASTRBM_UNROLL
      for (int chain = 0; chain < 2; ++chain) {
        const Words* own = pairs + (worker.group * kChains + worker.lane / 4 + 8 * chain) * stride;
        const PlainRow row = {own[0], own[4], layer.gap, tile.layer % 2 == 1};
        FASTRBM_UNROLL
        for (int word = 0; word < 4; ++word) {
          visit(row, Site{chain, word, word, unit_of(tile.number, q, word) < layer.units});
        }
      }
    } else {
      for_each_unit<kScope>(problem, tile.layer, worker, tile.number, visit);
    }
  }

  // Turns a tile's fields into its new state, and sends that to the team.
  __device__ __forceinline__ void update(Values& values, const Values& noise, const Step& step,
                                         Tile tile, double (&gains)[2]) const {
    Values message;
    for_each_value(tile, [&](const auto& row, Site site) {
      float& value = values[site.chain][site.word];
      const Outcome outcome = advance<kMode>(row, site, step, value, noise[site.chain][site.word]);
      value = outcome.x;
      // The weights of a bit that is padding are 0.
      message[site.chain][site.word] = kPlain ? value : site.real ? outcome.scale * value : 0.0f;
      if (kMode == Mode::kAnneal) gains[site.chain] += site.real ? outcome.gain : 0.0f;
    });
    if (!step.final_half) send(tile, message);
  }

  __device__ __forceinline__ void write_state(const Values& values, Tile tile) const {
    for_each_site<Row<>>(problem, tile.layer, worker, tile.number, [&](auto&, Site site) {
      const float x = values[site.chain][site.word];
      require(is_finite(x) || !site.real, 0.0f, problem, Fault::kResult, 0);
      write(problem.layers[tile.layer], worker, site, x);
    });
  }

  __device__ __forceinline__ int& spoiled(int chain) const {
    return team.header().spoiled[worker.lane / 4 + 8 * chain];
  }

  // Makes the results NaN for the chains that have drawn it. The team must have synchronised.
  __device__ __forceinline__ void spoil_results() const {
    if (!spoiled(0) && !spoiled(1)) return;
    require(false, 0.0f, problem, Fault::kResult, 0);
    for (int lowest = 0; lowest < 2; ++lowest) {
      for_each_tile(problem, worker, lowest, [&](Tile tile) {
        for_each_site<Row<>>(problem, tile.layer, worker, tile.number, [&](auto&, Site site) {
          if (spoiled(site.chain)) write(problem.layers[tile.layer], worker, site, NAN);
        });
      });
    }
  }

  // A lane's share of a tile waits in global memory between these two.
  __device__ __forceinline__ void keep(const Values& values, float* kept, Tile tile) const {
    float* own = kept_place(kept, tile);
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) own[i * kWarp] = values[i / 4][i % 4];
  }

  __device__ __forceinline__ void fetch(Values& values, float* kept, Tile tile) const {
    const float* own = kept_place(kept, tile);
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) values[i / 4][i % 4] = own[i * kWarp];
  }

  // The tiles whose message may change from step to step. Each four tiles interleave 64 units.
  __device__ __forceinline__ static Span free_tiles(const Layer& layer) {
    if (kMode != Mode::kMeanField) return {0, layer.tiles};
    const Span units = free_columns(layer, layer.units);
    if (units.begin == units.end) return {layer.tiles, layer.tiles};
    const int end = (units.end + 63) / 64 * 4;
    return {units.begin / 64 * 4, end < layer.tiles ? end : layer.tiles};
  }

 private:
  __device__ __forceinline__ bool sends_bits(int index) const {
    return kPlain || (kMode != Mode::kMeanField && problem.layers[index].sends_bits);
  }

  __device__ __forceinline__ static void clear(Values& values) {
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) values[i / 4][i % 4] = 0.0f;
  }

  __device__ __forceinline__ float* kept_place(float* kept, Tile tile) const {
    const int64_t group = int64_t(blockIdx.x / problem.team) * problem.groups + worker.group;
    const int number = problem.layers[tile.layer].first_tile + tile.number;
    return kept + (group * problem.tiles + number) * 8 * kWarp + worker.lane;
  }

  // The first of a neighbour's chunks whose weights are cached. Those that each step reads are.
  __device__ __forceinline__ static int first_cached(const Layer& source, const Link& link) {
    if (kMode != Mode::kMeanField) return 0;
    const int wanted = free_tiles(source).begin, last = link.depth - link.cached_depth;
    return wanted < last ? wanted : last;
  }

  __device__ __forceinline__ static Fragment* cached_weights(const Link& link, int in_block) {
    return shared_memory() + link.cache_offset + in_block * link.cached_depth * link.width * kWarp;
  }

  __device__ __forceinline__ static Words* table(const Problem& problem, const Layer& layer,
                                                 int in_block) {
    return reinterpret_cast<Words*>(shared_memory()) + layer.tables_offset +
           in_block * problem.table_lines * 4;
  }

  __device__ __forceinline__ static void fill_tables(const Problem& problem, int index) {
    const Layer& layer = problem.layers[index];
    const int rank = blockIdx.x % problem.team, lines = problem.table_lines;
    for (int i = threadIdx.x; i / 4 / lines * problem.team + rank < layer.tiles; i += blockDim.x) {
      const int tile = i / 4 / lines * problem.team + rank, line = i / 4 % lines, q = i % 4;
      Words& own = table(problem, layer, 0)[i];
      if (line < kStepLines) {
        if (layer.links[line].offset < 0 || !problem.layers[index - 1 + 2 * line].sends_bits)
          continue;
        start_copy(reinterpret_cast<Fragment*>(&own),
                   reinterpret_cast<Fragment*>(steps_of(problem, index, line, tile) + q));
      } else if (kPlain && (line % 2 == 0 || kMode == Mode::kAnneal)) {
        const Operand<float>& biases =
            problem.parameters[line % 2 ? layer.first_of_base : layer.first_parameter];
        const int row = row_in(problem, (line - kStepLines) / 2);
        const float* from = biases.row(row < 0 ? problem.rows - 1 : row);
        FASTRBM_UNROLL
        for (int word = 0; word < 4; ++word) {
          const int unit = unit_of(tile, q, word);
          own.of[word] = __ldg(from + (unit < layer.units ? unit : 0) * biases.unit_stride);
        }
      }
    }
  }

  // The copies run on until `begin`.
  __device__ __forceinline__ static const Problem& fill_cache(const Problem& problem) {
    for (int each = 1; each < 2 * problem.n_layers - 1; ++each) {
      const Layer& layer = problem.layers[each / 2];
      const Link& link = layer.links[each % 2];
      const int skipped = first_cached(problem.layers[each / 2 - 1 + each % 2 * 2], link);
      for (int tile = blockIdx.x % problem.team; tile < layer.tiles; tile += problem.team) {
        const Fragment* from = packed_weights(problem, link, tile) + skipped * link.width * kWarp;
        Fragment* to = cached_weights(link, tile / problem.team);
        for (int i = threadIdx.x; i < link.cached_depth * link.width * kWarp; i += blockDim.x) {
          start_copy(to + i, from + i);
        }
      }
    }
    for (int index = 0; kMode != Mode::kMeanField && index < problem.n_layers; ++index) {
      fill_tables(problem, index);
    }
    return problem;
  }

  // Adds one part of a tile's fields, as tile.h numbers them.
  __device__ __forceinline__ void add_reals(Values& values, Tile tile, int part) const {
    const int side = side_of(part);
    const Link& link = problem.layers[tile.layer].links[side];
    if (link.offset < 0) return;
    const Layer& from = problem.layers[tile.layer - 1 + 2 * side];
    const Span tiles = span_of(part, free_tiles(from), from.tiles);
    const int skipped = first_cached(from, link);
    const int cached_end = part < kHeldParts ? tiles.begin : skipped + link.cached_depth;
    const int split = tiles.end < cached_end ? tiles.end : cached_end;
    const Fragment* message = team.message(from) + worker.lane;
    Fields fields;
    add_terms(fields, message + skipped * link.width * kWarp,
              cached_weights(link, tile.in_block) + worker.lane,
              {tiles.begin - skipped, split - skipped}, link.width);
    add_terms(fields, message, packed_weights(problem, link, tile.number) + worker.lane,
              {split, tiles.end}, link.width);
    fields.add_to(values);
  }

  // What is not on chip comes first, as the wait for the messages hides its first chunk.
  template <bool kSpins>
  __device__ __forceinline__ void add_planes(Sums& sums, const uint32_t* bits, const Link& link,
                                             Tile tile) {
    const uint32_t* own = bits + worker.lane % 4 * 8 + worker.lane / 4;
    const auto await = [&] { team.receive(1 - tile.layer % 2); };
    if (link.cached_depth < link.depth) {
      const Fragment* rest =
          packed_weights(problem, link, tile.number) + link.cached_depth * kBitChunk * kWarp;
      sums.add<kSpins>(
          own + link.cached_depth * kWarp, rest + worker.lane, link.depth - link.cached_depth,
          [](const Fragment* from) { return stream_in(from); }, await);
    }
    if (link.cached_depth == 0) return;
    sums.add<kSpins>(
        own, cached_weights(link, tile.in_block) + worker.lane, link.cached_depth,
        [](const Fragment* from) { return *from; }, await);
  }

  __device__ __forceinline__ void add_bits(Values& values, const Step& step, Tile tile, int side) {
    const Layer &layer = problem.layers[tile.layer],
                &from = problem.layers[tile.layer - 1 + 2 * side];
    const uint32_t* bits = reinterpret_cast<const uint32_t*>(team.message(from));
    const Words steps = table(problem, layer, tile.in_block)[4 * side + worker.lane % 4];
    const bool given = step.first && tile.layer % 2 == 1 && team.header().fractional;
    const float least = fminf(fminf(steps.of[0], steps.of[1]), fminf(steps.of[2], steps.of[3]));
    if (__all_sync(0xFFFFFFFF, least >= 0 && !given)) {
      Sums sums;
      if (from.gap == 1) {
        add_planes<false>(sums, bits, layer.links[side], tile);
      } else {
        add_planes<true>(sums, bits, layer.links[side], tile);
      }
      return sums.add_to(values, steps);
    }
    team.receive(1 - tile.layer % 2);
    Tiled fields;
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) fields.values[i / 4][i % 4] = values[i / 4][i % 4];
    fields = add_off_grid(fields, problem, tile.layer, side, tile.number, bits, given,
                          worker.rows[0], worker.rows[1]);
    FASTRBM_UNROLL
    for (int i = 0; i < 8; ++i) values[i / 4][i % 4] = fields.values[i / 4][i % 4];
  }

  __device__ __forceinline__ void send(Tile tile, Values& message) const {
    if (!sends_bits(tile.layer)) return team.send_terms(tile, message);
    uint32_t byte = 0;
    float sums[2];
    FASTRBM_UNROLL
    for (int chain = 0; chain < 2; ++chain) {
      const float* x = message[chain];
      FASTRBM_UNROLL
      for (int word = 0; word < 4; ++word) byte |= uint32_t(x[word] > 0) << (2 * word + chain);
      sums[chain] = (x[0] + x[1]) + (x[2] + x[3]);
    }
    team.send_bits(tile, byte);
    if (is_finite(sums[0] + sums[1])) return;
    FASTRBM_UNROLL
    for (int chain = 0; chain < 2; ++chain) {
      if (!is_finite(sums[chain])) team.raise(spoiled(chain));
    }
  }
};

}  // namespace fastrbm::cuda
