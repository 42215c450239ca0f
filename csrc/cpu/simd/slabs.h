// The two halves of a spike-and-slab sweep, each from its products to its new state.
#pragma once

#include "cpu/simd/draw.h"
#include "cpu/simd/lists.h"
#include "cpu/simd/products.h"
#include "cpu/slab_jobs.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// The random numbers of one layer in a tile. Rows must be taken in order, from 0.
class TileNoise {
 public:
  // Philox's layers.
  enum Which { kVisible, kSpike, kSlab };

  FASTRBM_INLINE TileNoise(const SlabDraw& job, Which layer)
      : key_(key_at(job.key, 0, layer)), tile_(job.tile), first_row_(job.chains.first_row) {}

  __attribute__((noinline)) const Words (&words(int64_t r)) [kVectors] {
    if (r % kNoiseRows == 0) {
      int64_t rows[kNoiseRows];
      for (int i = 0; i < kNoiseRows; ++i) rows[i] = first_row_ + r + i;
      random_words(key_, tile_, rows, words_);
    }
    return words_[r % kNoiseRows];
  }

  __attribute__((noinline)) void normals(int64_t r, int vectors, Row& x) {
    standard_normals(words(r), x, vectors);
  }

 private:
  Words words_[kNoiseRows][kVectors];
  Key key_;
  int64_t tile_, first_row_;
};

FASTRBM_INLINE float beta_of(const SlabDraw& job, int64_t r) {
  if (job.betas) return job.betas[1];
  return job.model->beta.data ? *job.model->beta.row(job.chains.first_row + r) : 1.0f;
}

FASTRBM_INLINE void output_row(const SlabDraw& job, const Layer& layer, int64_t r,
                               const Floats* x) {
  write_row(layer.out + (job.chains.first_row + r) * layer.units + job.tile * kTile, x,
            width_of(layer, job.tile));
}

FASTRBM_INLINE void keep_visible(const SlabChains& chains, int64_t at, Floats x) {
  write(chains.visibles + at, x);
  if (chains.squares) write(chains.squares + at, x * x);
}

void load_visibles(const SlabModel& model, const SlabChains& chains, int64_t tile) {
  Reader state(model.visible.state, tile, width_of(model.visible, tile), kZeros);
  for (int64_t r = 0, at = tile * chains.rows * kTile; r < chains.rows; ++r, at += kTile) {
    const Span x = state(chains.first_row + r);
    for (int v = 0; v < kVectors; ++v) keep_visible(chains, at + v * kLanes, x[v]);
  }
}

bool draw_slabs(const SlabDraw& job) {
  const SlabModel& model = *job.model;
  const SlabChains chains = job.chains;
  const int64_t rows = chains.rows, inputs = model.visible.units;
  for (int which = 0; !job.summed && which < (chains.squares ? 2 : 1); ++which) {
    sum_by_products(
        {inputs, rows, nullptr, nullptr, which ? chains.squares : chains.visibles},
        {slab_strip(model, which, true, job.tile), job.panels[which], 0, inputs, nullptr},
        chains.sums[which]);
  }

  const int width = width_of(model.spike, job.tile);
  const int vectors = (width + kInStep * kLanes - 1) / (kInStep * kLanes) * kInStep;
  Reader biases(model.spike.parameters[0], job.tile, width, kZeros);
  Reader means(model.slab.parameters[0], job.tile, width, kZeros);
  const Span mean = means(0);
  TileNoise spike_noise(job, TileNoise::kSpike), slab_noise(job, TileNoise::kSlab);
  Floats check = {};
  for (int64_t r = 0; r < rows; ++r) {
    const Span linear{chains.sums[0] + r * kTile}, quadratic{chains.sums[1] + r * kTile};
    const Span bias = biases(chains.first_row + r);
    const auto logit = [&](float beta, int v) {
      const Floats field = beta * linear[v], tilt = field * fma(splat(0.5f), field, mean[v]);
      return bias[v] + (chains.squares ? fma(splat(-0.5f * beta), quadratic[v], tilt) : tilt);
    };
    const float beta = beta_of(job, r);
    Row logits;
    for (int v = 0; v < vectors; ++v) logits[v] = logit(beta, v);
    if (job.betas) {
      const auto [linear_part, ratio] = softplus_change(
          [&](int v) { return logit(job.betas[0], v); }, [&](int v) { return logits[v]; }, vectors);
      const Floats change = linear_part + log(ratio);
      chains.log_weights[r] += sum_lanes(change);
      check = fma(change, Floats{}, check);
    }

    const Words* words = spike_noise.words(r);
    uint64_t on = 0;
    for (int first = 0; first < vectors; first += kInStep) {
      Floats odds[kInStep];
      for (int i = 0; i < kInStep; ++i) odds[i] = limited(-logits[first + i]);
      exp_each(odds);
      for (int i = 0, v = first; i < kInStep; ++i, ++v) {
        check += odds[i];
        const FiringTest<Floats> test = firing_test(to_floats(Ints(words[v] >> 8)), odds[i]);
        on |= bits_below(test.lhs, test.rhs) << (v * kLanes);
      }
    }
    chains.spikes[job.tile * rows + r] = on & first_bits(width);

    Row spike, slab;
    slab_noise.normals(r, vectors, slab);
    for (int v = 0; v < vectors; ++v) {
      spike[v] = lanes_at(on, v) ? splat(1.0f) : Floats{};
      slab[v] = fma(spike[v], fma(splat(beta), linear[v], mean[v]), slab[v]);
      check = fma(slab[v], Floats{}, check);
      write(chains.slabs + (job.tile * rows + r) * kTile + v * kLanes, slab[v]);
    }
    for (int v = 0; chains.gated && v < kVectors; ++v) {
      const int64_t at = (job.tile * rows + r) * kTile + v * kLanes;
      write(chains.gated + at, v < vectors ? spike[v] * slab[v] : Floats{});
      write(chains.fired + at, v < vectors ? spike[v] : Floats{});
    }
    if (job.output) output_row(job, model.spike, r, spike), output_row(job, model.slab, r, slab);
  }
  return !bits_of(check != check);
}

// Adds the panel rows of the spikes that are on, each times its slab if `Weighted`. Each weight is
// loaded for a single use, so this beats a dense product up to about 60% of the spikes on.
template <bool Weighted>
FASTRBM_INLINE void add_spikes(uint64_t on, const float* slabs, const float* panel, bool from_zero,
                               float* sums) {
  Floats total[kListVectors];
  FASTRBM_UNROLL
  for (int v = 0; v < kListVectors; ++v) total[v] = from_zero ? Floats{} : Span{sums}[v];
  for (; on; on &= on - 1) {
    const int64_t unit = __builtin_ctzll(on);
    const Span weights{panel + unit * kTile};
    FASTRBM_UNROLL
    for (int v = 0; v < kListVectors; ++v) {
      total[v] = Weighted ? fma(splat(slabs[unit]), weights[v], total[v]) : total[v] + weights[v];
    }
  }
  FASTRBM_UNROLL
  for (int v = 0; v < kListVectors; ++v) write(sums + v * kLanes, total[v]);
}

// The gated slabs through the weight (0), or the spikes through the modulation (1).
void sum_over_spikes(const SlabDraw& job, int which, float* sums) {
  const Strip strip = slab_strip(*job.model, which, false, job.tile);
  const SlabChains chains = job.chains;
  const int64_t inputs = strip.source->units;
  const int width = width_of(*strip.target, job.tile);
  alignas(64) float part[kTile * kTile];
  for (int64_t first = 0; first < inputs; first += kTile) {
    const float* panel = job.panels[which] ? job.panels[which] + first * kTile : part;
    if (panel == part) pack_floats(strip, first, smaller(kTile, inputs - first), part);
    Lookahead next = {panel, 4 * kTile * kTile, 4 * kTile, int(kTile / chains.rows + 1)};
    for (int64_t r = 0, at = first / kTile * chains.rows; r < chains.rows; ++r, ++at) {
      if (panel != part) next.advance();
      for (int column = 0; column < width; column += kListVectors * kLanes) {
        const float* slabs = chains.slabs + at * kTile;
        float* to = sums + r * kTile + column;
        which == 0 ? add_spikes<true>(chains.spikes[at], slabs, panel + column, first == 0, to)
                   : add_spikes<false>(chains.spikes[at], slabs, panel + column, first == 0, to);
      }
    }
  }
}

bool draw_visibles(const SlabDraw& job) {
  const Layer& layer = job.model->visible;
  const SlabChains chains = job.chains;
  const int64_t rows = chains.rows;
  if (!job.summed) sum_over_spikes(job, 0, chains.sums[0]);
  if (!job.summed && chains.squares) sum_over_spikes(job, 1, chains.sums[1]);

  const int width = width_of(layer, job.tile), vectors = (width + kLanes - 1) / kLanes;
  Reader precisions(job.model->precision, job.tile, width, kOnes);
  const Span precision = precisions(0);
  TileNoise noise(job, TileNoise::kVisible);
  Row deviation;
  Floats check = {};
  for (int64_t r = 0, at = job.tile * rows * kTile; r < rows; ++r, at += kTile) {
    const Span field{chains.sums[0] + r * kTile}, added{chains.sums[1] + r * kTile};
    const Floats beta = splat(beta_of(job, r));
    const uint64_t held =
        layer.clamp.data ? held_bits(layer.clamp, job.tile, width, chains.first_row + r) : 0;
    Row x;
    noise.normals(r, vectors, x);
    for (int v = 0; v < vectors && (r == 0 || chains.squares); ++v) {
      deviation[v] = 1.0f / sqrt(chains.squares ? fma(beta, added[v], precision[v]) : precision[v]);
    }
    for (int v = 0; v < vectors; ++v) {
      x[v] = fma(beta * field[v], deviation[v], x[v]) * deviation[v];
      if (held) x[v] = lanes_at(held, v) ? Span{chains.visibles + at}[v] : x[v];
      check = fma(x[v], Floats{}, check);
      keep_visible(chains, at + v * kLanes, x[v]);
    }
    if (job.output) output_row(job, layer, r, x);
  }
  return !bits_of(check != check);
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
