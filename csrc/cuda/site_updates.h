// Starting, updating and writing out the layers of a model with a categorical layer. A thread takes
// a strand of a row: every `Sites::strands`-th column.
#pragma once

#include "cuda/site_fields.h"
#include "cuda/step.h"

namespace fastrbm::cuda {

// It reads its inputs from `row`, and has the random numbers and results of `slot`. A place beyond
// the block's last row repeats that, and is not `real`.
struct Strand {
  int group, member, number;
  uint32_t row, slot;
  bool real;
};

// One row's entries among the quads of its group.
template <class T>
struct Entries {
  T* first;

  __device__ __forceinline__ Entries(Quad<T>* quads, const Strand& strand)
      : first(reinterpret_cast<T*>(quads) + strand.member) {}

  __device__ __forceinline__ T& operator[](int i) const { return first[int64_t(i) * kGroup]; }
};

template <class Visit>
__device__ __forceinline__ void for_each_column(const Block& block, const Strand& strand,
                                                Span columns, Visit visit) {
#pragma unroll 1
  for (int i = columns.begin + strand.number; i < columns.end; i += block.sites.strands) visit(i);
}

// A strand has one chain, which is the first of a `Step`.
__device__ __forceinline__ Site at_unit(int unit) { return {0, 0, unit, true}; }

// A site takes the word that a unit of its number would.
__device__ __forceinline__ float noise_of(Key key, uint32_t slot, int column, bool normal) {
  uint64_t words[1][4] = {
      {uint64_t(column / 64 * 16 + column % 16), slot, key.offset, key.offset >> 32}};
  encrypt(words, key);
  float lower, upper;
  noise_from(uint32_t(column & 32 ? words[0][2] : words[0][0]),
             uint32_t(column & 32 ? words[0][3] : words[0][1]), normal, lower, upper);
  return column & 16 ? upper : lower;
}

// A site's distribution, where `logit(unit)` gives each of its units' logits.
template <class Logit>
class Softmax {
 public:
  __device__ __forceinline__ Softmax(Span units, Logit logit) : units_(units), logit_(logit) {
    for (int unit = units.begin; unit < units.end; ++unit) most_ = fmaxf(most_, logit(unit));
    for (int unit = units.begin; unit < units.end; ++unit) total_ += mass(unit);
  }

  __device__ __forceinline__ float log_partition() const { return most_ + logf(total_); }
  __device__ __forceinline__ float probability(int unit) const { return mass(unit) / total_; }

  // The share is above 0, and the sum runs as the total did. So only a unit with mass can reach it.
  __device__ __forceinline__ int pick(float bits) const {
    const float share = (bits + 0.5f) * 0x1p-24f * total_;
    float sum = 0;
    for (int unit = units_.begin; unit < units_.end; ++unit) {
      if ((sum += mass(unit)) >= share) return unit;
    }
    return kSpoilt;
  }

 private:
  __device__ __forceinline__ float mass(int unit) const { return expf(logit_(unit) - most_); }

  Span units_;
  Logit logit_;
  float most_ = -INFINITY, total_ = 0;
};

// What a pass over a layer does. Tempering weighs the even layers before the swaps, and draws them
// after. Annealing does both at once.
struct Duty {
  bool draws, weighs;
};

template <class AnyRow>
__device__ __forceinline__ void start_units(const Block& block, int index, const Strand& strand,
                                            const Step& step, Mode mode) {
  const AnyRow row(block.problem, index, strand.row);
  const Entries<float> states(block.fields(index, strand.group), strand),
      values(block.values(index, strand.group), strand);
  for_each_column(block, strand, {0, block.problem.layers[index].units}, [&](int unit) {
    const float scale =
        mode == Mode::kAnneal ? row.at(unit, step.before[0]).scale : row.own(unit).scale;
    const float x = row.start(unit, !row.odd() || row.held(unit));
    states[unit] = x;
    values[unit] = scale * x;
  });
}

__device__ __forceinline__ void start_sites(const Block& block, int index, const Strand& strand,
                                            Mode mode) {
  const SiteLayer& layer = block.sites.layers[index];
  const Row<> row(block.problem, index, strand.row);
  const Entries<int> picks(block.picks(index, strand.group), strand);
  const Entries<float> values(block.values(index, strand.group), strand);
  for_each_column(block, strand, {0, layer.columns}, [&](int site) {
    const bool used = !row.odd() || row.held(site);
    const int first = site * layer.categories;
    int pick = kSpread;
    if (used && layer.indices.data) {
      const int64_t given = __ldg(layer.indices.row(strand.row) + site * layer.indices.unit_stride);
      const bool good = given >= 0 && given < layer.categories;
      require(good, 0.0f, block.problem, Fault::kState, index);
      pick = good ? first + int(given) : kSpoilt;
    }
    picks[site] = pick;
    if (mode != Mode::kMeanField) return;
    for (int unit = first; unit < first + layer.categories; ++unit) {
      values[unit] = row.start(unit, used);
    }
  });
}

// Checks the part of the caller's state that a sweep reads, and makes a layer send it.
template <Scope kScope>
__device__ __forceinline__ void start_layer(const Block& block, int index, const Strand& strand,
                                            const Step& step, Mode mode) {
  if (block.sites.layers[index].categories > 1) return start_sites(block, index, strand, mode);
  visit_row<kScope>(block.problem.layers[index], [&](auto tag) {
    start_units<typename decltype(tag)::Type>(block, index, strand, step, mode);
  });
}

template <Mode kMode, class AnyRow>
__device__ __forceinline__ double update_units(const Block& block, int index, const Strand& strand,
                                               const Step& step, Duty duty) {
  const AnyRow row(block.problem, index, strand.row);
  const Entries<float> fields(block.fields(index, strand.group), strand),
      values(block.values(index, strand.group), strand);
  const Key key = key_at(step.key, 0, index);
  constexpr bool kNormal = AnyRow::Unit::kNoise == Noise::kNormal;
  double gain = 0;
  for_each_column(block, strand, block.free(index), [&](int unit) {
    const bool random = kMode != Mode::kMeanField && duty.draws;
    const float noise = random ? noise_of(key, strand.slot, unit, kNormal) : 0.0f;
    const Outcome outcome = advance<kMode>(row, at_unit(unit), step, fields[unit], noise);
    gain += outcome.gain;
    if (!duty.draws) return;
    fields[unit] = outcome.x;
    values[unit] = outcome.scale * outcome.x;
  });
  return gain;
}

template <Mode kMode>
__device__ __forceinline__ double update_sites(const Block& block, int index, const Strand& strand,
                                               const Step& step, Duty duty) {
  const int categories = block.sites.layers[index].categories;
  const Row<> row(block.problem, index, strand.row);
  const Entries<float> fields(block.fields(index, strand.group), strand),
      values(block.values(index, strand.group), strand);
  const Entries<int> picks(block.picks(index, strand.group), strand);
  const Key key = key_at(step.key, 0, index);
  const bool weighs = kMode == Mode::kAnneal && duty.weighs;
  double gain = 0;
  for_each_column(block, strand, block.free(index), [&](int site) {
    const Span units = {site * categories, (site + 1) * categories};
    const auto law_at = [&](float beta) {
      return Softmax(units, [&, beta](int unit) {
        if (kMode != Mode::kAnneal) return row.own(unit).bias + fields[unit];
        return row.at(unit, beta).bias + beta * fields[unit];
      });
    };
    if (!row.held(site)) {
      const auto law = law_at(row.odd() ? step.before[0] : step.after[0]);
      if (kMode == Mode::kMeanField) {
        picks[site] = kSpread;
        for (int unit = units.begin; unit < units.end; ++unit) values[unit] = law.probability(unit);
      } else if (duty.draws) {
        picks[site] = law.pick(noise_of(key, strand.slot, site, false));
      }
      if (weighs && !row.odd()) {
        gain += law.log_partition() - law_at(step.before[0]).log_partition();
        return;
      }
    }
    if (!weighs) return;
    // A site that is not summed out counts as one held unit that is on.
    const int unit = picks[site];
    gain += unit < 0 ? NAN : Move(row, at_unit(unit), step, fields[unit]).gain(1, true, row.odd());
  });
  return gain;
}

// Turns a layer's fields into its new state, and returns the strand's change of log-mass.
template <Mode kMode, Scope kScope>
__device__ __forceinline__ double update_layer(const Block& block, int index, const Strand& strand,
                                               const Step& step, Duty duty) {
  if (block.sites.layers[index].categories > 1) {
    return update_sites<kMode>(block, index, strand, step, duty);
  }
  return visit_row<kScope>(block.problem.layers[index], [&](auto tag) {
    return update_units<kMode, typename decltype(tag)::Type>(block, index, strand, step, duty);
  });
}

__device__ __forceinline__ void write_layer(const Block& block, int index, const Strand& strand,
                                            Mode mode) {
  const Problem& problem = block.problem;
  const SiteLayer& layer = block.sites.layers[index];
  const Entries<int> picks(block.picks(index, strand.group), strand);
  const int units = problem.layers[index].units;
  if (layer.categories > 1 && mode != Mode::kMeanField) {
    int64_t* out = reinterpret_cast<int64_t*>(problem.layers[index].out);
    for_each_column(block, strand, {0, layer.columns}, [&](int site) {
      const int unit = picks[site];
      require(unit >= 0, 0.0f, problem, Fault::kResult, 0);
      out[int64_t(strand.slot) * layer.columns + site] =
          unit < 0 ? -1 : unit - site * layer.categories;
    });
    return;
  }
  const Entries<float> states(
      layer.categories > 1 ? block.values(index, strand.group) : block.fields(index, strand.group),
      strand);
  for_each_column(block, strand, {0, units}, [&](int unit) {
    const int pick = layer.categories > 1 ? picks[unit / layer.categories] : kSpread;
    const float x = pick == kSpread ? states[unit] : pick == kSpoilt ? NAN : float(unit == pick);
    require(is_finite(x), 0.0f, problem, Fault::kResult, 0);
    problem.layers[index].out[int64_t(strand.slot) * units + unit] = x;
  });
}

}  // namespace fastrbm::cuda
