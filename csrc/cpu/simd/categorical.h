// Drawing, weighing and relaxing 64 sites of a categorical layer.
//
// The logits of a band of rows are transposed, so that each lane is a row. A site's softmax is then
// a plain loop over its categories, however many there are, and no lane waits for another.
#pragma once

#include "cpu/simd/draw.h"
#include "cpu/simd/indices.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Writes the first `width` columns of a band of rows as vectors, rounded up to whole squares.
FASTRBM_INLINE void turn(const Row (&rows)[kLanes], int width, Floats* columns) {
  for (int v = 0; v * kLanes < width; ++v) {
    Floats square[kLanes];
    FASTRBM_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = rows[i][v];
    transpose(square);
    FASTRBM_UNROLL
    for (int i = 0; i < kLanes; ++i) columns[v * kLanes + i] = square[i];
  }
}

class SiteBand {
 public:
  FASTRBM_INLINE SiteBand(const Draw& job, SiteTask task, float* scratch)
      : job_(job),
        layer_(*job.patch.layer),
        task_(task),
        categories_(layer_.categories),
        count_(sites_in(job.patch)),
        first_unit_(job.patch.tile * kTile * categories_),
        has_base_(layer_.has_base()),
        draws_(task == SiteTask::kDraw && !job.weigh_only),
        weighs_(has_base_ && job.log_weights),
        slopes_(reinterpret_cast<Floats*>(scratch)),
        bases_(slopes_ + categories_ + kTile),
        masses_(bases_ + categories_ + kTile) {}

  // False if a free site had no distribution.
  FASTRBM_INLINE bool run() {
    for (int64_t first = 0; first < job_.patch.rows; first += kLanes) {
      begin(first);
      int64_t waiting = 0;
      for (int64_t tile = 0, site = 0; site < count_; ++tile) {
        waiting += add_logits(tile, waiting);
        int64_t used = 0;
        for (; used + categories_ <= waiting; used += categories_) update(site++, used);
        waiting -= used;
        for (int64_t c = 0; used && c < waiting; ++c) slopes_[c] = slopes_[used + c];
        for (int64_t c = 0; used && has_base_ && c < waiting; ++c) bases_[c] = bases_[used + c];
      }
      for (int i = 0; i < rows_; ++i) finish(i);
    }
    return !bits_of(check_ != check_);
  }

 private:
  // A site's largest logit, and the sum of its masses relative to that.
  struct Softmax {
    Floats most, total;
  };

  // The last row repeats if there are too few.
  FASTRBM_INLINE void begin(int64_t first) {
    rows_ = int(smaller(kLanes, job_.patch.rows - first));
    changes_ = Floats{};
    for (int i = 0; i < kLanes; ++i) {
      const Seat& seat = seats_[i] = seat_of(job_, first + smaller(i, rows_ - 1));
      before_[i] = seat.beta_before, after_[i] = seat.beta_after;
      const bool clamped = layer_.clamp.data && task_ == SiteTask::kDraw;
      held_[i] = clamped ? held_bits(layer_.clamp, job_.patch.tile, count_,
                                     job_.patch.first_row + seat.row)
                         : 0;
      if (task_ != SiteTask::kRelax || !job_.sinks.values) continue;
      // The last tile's padding must be finite.
      float* last = value_of(i, (count_ * categories_ - 1) / kTile * kTile);
      for (int v = 0; v < kVectors; ++v) write(last + v * kLanes, Floats{});
    }
    if (!draws_) return;
    Row bits[kLanes];
    for (int i = 0; i < kLanes; i += kNoiseRows) {
      Words words[kNoiseRows][kVectors];
      if (i < rows_) words_of(job_, first + i, words);
      for (int r = 0; r < kNoiseRows; ++r) {
        for (int v = 0; v < kVectors; ++v)
          bits[i + r][v] = i < rows_ ? to_floats(Ints(words[r][v] >> 8)) : Floats{};
      }
    }
    turn(bits, count_, noise_);
  }

  // Appends a tile's logits, or with a base their slopes in beta, and returns how many.
  FASTRBM_INLINE int add_logits(int64_t tile, int64_t at) {
    DiscreteView view({&layer_, first_unit_ / kTile + tile, job_.patch.first_row, job_.patch.rows});
    Inflow inflows[2] = {job_.inflows[0], job_.inflows[1]};
    for (Inflow* in = inflows; in < inflows + job_.n_inflows; ++in) {
      in->sums = static_cast<const float*>(in->sums) + tile * job_.patch.rows * kTile;
      if (in->quantum) in->quantum += tile * kTile;
      if (in->origin) in->origin += tile * kTile;
    }
    Row logits[kLanes], bases[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      Row field;
      view.gather(inflows, job_.n_inflows, seats_[i], field);
      const Span bias = view.bias(seats_[i].row);
      FASTRBM_UNROLL
      for (int v = 0; v < kVectors; ++v) logits[i][v] = field[v] + bias[v];
      if (!has_base_) continue;
      const Span base = view.base_bias(seats_[i].row);
      for (int v = 0; v < kVectors; ++v) logits[i][v] -= bases[i][v] = base[v];
    }
    turn(logits, view.width, slopes_ + at);
    if (has_base_) turn(bases, view.width, bases_ + at);
    return view.width;
  }

  // Leaves each category's relative mass in `masses_`.
  FASTRBM_INLINE Softmax softmax(int64_t at, Floats beta) {
    const int64_t count = categories_;
    Floats* const masses = masses_;
    const Floats* logits = slopes_ + at;
    if (has_base_) {
      for (int64_t c = 0; c < count; ++c) masses[c] = fma(beta, logits[c], bases_[at + c]);
      logits = masses;
    }
    Floats most = logits[count - 1], other = most, total = {};
    for (int64_t c = 0; c + 1 < count; c += 2)
      most = max(logits[c], most), other = max(logits[c + 1], other);
    most = max(most, other);
    for (int64_t first = 0; first < count; first += kInStep) {
      Floats some[kInStep];
      FASTRBM_UNROLL
      for (int i = 0; i < kInStep; ++i)
        some[i] = max(logits[smaller(first + i, count - 1)] - most, splat(-kLogitLimit));
      exp_each(some);
      FASTRBM_UNROLL
      for (int i = 0; i < kInStep; ++i) {
        if (first + i < count) total += masses[first + i] = some[i];
      }
    }
    return {most, total};
  }

  // The first category at which the running sum reaches a uniform share of the total. That share is
  // at least 2^-25, so a mass at the limit of the logits is never picked.
  FASTRBM_INLINE Ints pick(int site, Floats total) const {
    const Floats share = (noise_[site] + 0.5f) * 0x1p-24f * total;
    Floats sum = {};
    Ints index = {};
    for (int64_t c = 0; c < categories_; ++c) index -= (sum += masses_[c]) < share;
    return index;
  }

  FASTRBM_INLINE int64_t given(int i, int site) const {
    return GivenIndices(job_.patch, job_.patch.first_row + seats_[i].origin)[site];
  }

  FASTRBM_INLINE float* value_of(int i, int64_t unit) const {
    return job_.sinks.values + (unit / kTile * job_.sinks.rows + seats_[i].replica) * kTile +
           unit % kTile;
  }

  FASTRBM_INLINE void update(int site, int64_t at) {
    if (task_ == SiteTask::kEnergy) {
      for (int i = 0; i < rows_; ++i) changes_[i] -= slopes_[at + given(i, site)][i];
      return;
    }
    if (task_ != SiteTask::kDraw) return give_means(site, at);
    const bool sums_out = weighs_ && !job_.odd;
    const Softmax old = sums_out ? softmax(at, before_) : Softmax{};
    const Softmax now = softmax(at, sums_out ? after_ : before_);
    Floats change = sums_out ? (now.most - old.most) + log(now.total / old.total) : Floats{};
    Floats check = now.total + old.total;
    if (draws_) picks_[site] = pick(site, now.total);
    for (int i = 0; layer_.clamp.data && i < kLanes; ++i) {
      if (!(held_[i] >> site & 1)) continue;
      picks_[site][i] = int32_t(given(i, site)), check[i] = 0;
      change[i] = sums_out ? (after_[i] - before_[i]) * slopes_[at + picks_[site][i]][i] : 0;
    }
    changes_ += change;
    check_ += check * 0.0f;
  }

  void give_means(int site, int64_t at) {
    const Softmax now = softmax(at, Floats{});
    const bool relaxes = task_ == SiteTask::kRelax,
               outputs = relaxes ? job_.sinks.output : bool(layer_.out);
    if (!relaxes) changes_ -= now.most + log(now.total) + now.total * 0.0f;
    if (!relaxes && !outputs) return;
    for (int64_t c = 0; c < categories_; ++c) {
      masses_[c] = slopes_[at + c] - now.most < -kLogitLimit ? Floats{} : masses_[c] / now.total;
    }
    const int64_t own = site * categories_, unit = first_unit_ + own;
    for (int i = 0; i < rows_; ++i) {
      const int64_t row = job_.patch.first_row + seats_[i].row;
      const bool held =
          relaxes && layer_.clamp.data && layer_.clamp.row(row)[unit * layer_.clamp.unit_stride];
      if (relaxes && !held) check_[i] += now.total[i] * 0.0f;
      const float* kept = held ? layer_.state.row(row) : nullptr;
      for (int64_t c = 0; c < categories_; ++c) {
        const float mean = held ? kept[(unit + c) * layer_.state.unit_stride] : masses_[c][i];
        if (outputs) layer_.out[row * layer_.units + unit + c] = mean;
        if (relaxes && job_.sinks.values) *value_of(i, own + c) = mean;
      }
    }
  }

  FASTRBM_INLINE void finish(int i) {
    const Seat& seat = seats_[i];
    const int64_t row = job_.patch.first_row + seat.row;
    float change = changes_[i];
    if (draws_) {
      int64_t indices[kTile];
      for (int site = 0; site < count_; ++site) indices[site] = picks_[site][i];
      send_indices(job_.patch, job_.sinks, seat.replica, indices);
      if (job_.sinks.output) {
        __builtin_memcpy(layer_.out_indices + row * layer_.sites() + job_.patch.tile * kTile,
                         indices, sizeof *indices * count_);
      }
      for (int site = 0; weighs_ && job_.odd && site < count_; ++site) {
        const int64_t unit = first_unit_ + site * categories_ + indices[site];
        const auto at = [&](const Operand<float>& x) { return x.row(row)[unit * x.unit_stride]; };
        change +=
            (seat.beta_after - seat.beta_before) * (at(layer_.parameters[0]) - at(layer_.base[0]));
      }
    }
    if (job_.log_weights) job_.log_weights[seat.replica] += change;
    if (weighs_) check_[i] += change * 0.0f;
  }

  const Draw job_;
  const Layer& layer_;
  const SiteTask task_;
  const int64_t categories_;
  const int count_;  // of sites
  const int64_t first_unit_;
  const bool has_base_, draws_, weighs_;
  Floats *const slopes_, *const bases_, *const masses_;  // by category
  int rows_;
  Seat seats_[kLanes];
  uint64_t held_[kLanes];
  Floats before_, after_, changes_, check_ = {}, noise_[kTile];
  Ints picks_[kTile];
};

bool update_sites(const Draw& job, SiteTask task, float* scratch) {
  return SiteBand(job, task, scratch).run();
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
