// Drawing and weighing a patch of real units.
#pragma once

#include "cpu/simd/draw.h"
#include "cpu/simd/units.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

template <class Unit>
class RealBand {
 public:
  FASTRBM_INLINE explicit RealBand(const Draw& job)
      : job_(job),
        view_(job.patch),
        own_(view_.layer.parameters, job.patch),
        base_(view_.layer.base, job.patch),
        drawn_(job.log_weights && !job.odd ? after_ : before_),
        by_row_(view_.layer.varies_by_row()) {}

  // False if a free unit had no distribution.
  FASTRBM_INLINE bool run() {
    Floats check = {};
    for (int64_t first = 0; first < job_.patch.rows; first += kNoiseRows) {
      Words words[kNoiseRows][kVectors];
      if (!job_.weigh_only) words_of(job_, first, words);
      for (int64_t r = first; r < smaller(first + kNoiseRows, job_.patch.rows); ++r) {
        const Seat seat = seat_of(job_, r);
        prefetch_sums(job_, r + 2);
        if (r == 0 || by_row_ || seat.beta_before != beta_before_ || seat.beta_after != beta_after_)
          move_to(seat);
        const uint64_t held = view_.held(seat.row);
        Row field, x = {};
        view_.gather(job_.inflows, job_.n_inflows, seat, field);
        if (!job_.weigh_only) check += draw(seat, view_.valid & ~held, field, words[r - first], x);
        view_.restore_held(seat, held, x);
        view_.emit(job_.sinks, seat, x, {reinterpret_cast<const float*>(drawn_scale_)});
        if (job_.log_weights) check += add_to_log_weight(job_, seat, change(seat, held, field, x));
      }
    }
    return !bits_of(check != check);
  }

 private:
  // Finds the units at a row's two betas. That takes divisions, roots and a logarithm, so they are
  // kept for as long as the rows share their parameters and betas: for a whole rung, at least.
  FASTRBM_INLINE void move_to(const Seat& seat) {
    beta_before_ = seat.beta_before, beta_after_ = seat.beta_after;
    const UnitSpan<Unit> own = own_(seat.row), base = base_(seat.row);
    const Span scale = view_.scale(seat.row);
    for (int v = 0; v < view_.vectors; ++v) {
      before_[v] = view_.layer.has_base()
                       ? base.towards(own.at(v, scale[v]), v, beta_before_, job_.odd)
                       : own.at(v, scale[v]);
      if (job_.log_weights) {
        after_[v] = base.towards(own.at(v, scale[v]), v, beta_after_, job_.odd);
        // The two sides of a swap have opposite changes, which cancel.
        constant_[v] = job_.seats || job_.odd ? Floats{} : after_[v].log_constant_over(before_[v]);
      }
      drawn_scale_[v] = drawn_[v].scale;
    }
  }

  // Returns a vector that is NaN somewhere if it failed.
  FASTRBM_INLINE Floats draw(const Seat& seat, uint64_t free, const Row& field,
                             const Words (&words)[kVectors], Row& x) const {
    static_assert(Unit::kNoise != Noise::kBits);
    const float beta = drawn_beta(job_, seat);
    Row normals;
    if (Unit::kNoise == Noise::kNormal) standard_normals(words, normals, view_.vectors);
    Floats check = {};
    for (int v = 0; v < view_.vectors; ++v) {
      const Floats noise =
          Unit::kNoise == Noise::kNormal ? normals[v] : uniform_of(to_floats(Ints(words[v] >> 9)));
      x[v] = drawn_[v].sample(beta * drawn_[v].scale * field[v], noise);
      if (~free) x[v] = lanes_at(free, v) ? x[v] : Floats{};
      check = fma(x[v], Floats{}, check);
    }
    return check;
  }

  // The row's change of log-mass between its betas.
  FASTRBM_INLINE Floats change(const Seat& seat, uint64_t held, const Row& field,
                               const Row& x) const {
    Floats total = {};
    for (int v = 0; v < view_.vectors; ++v) {
      const Unit &before = before_[v], &after = after_[v];
      Floats term = {};
      if (job_.odd || held) term = before.energy(x[v]) - after.energy(x[v]);
      if (!job_.odd) {
        const Floats from = seat.beta_before * before.scale * field[v];
        const Floats to = seat.beta_after * after.scale * field[v];
        const Floats summed_out = (after.log_varying(to) - before.log_varying(from)) + constant_[v];
        term = held ? (lanes_at(held, v) ? fma(to - from, x[v], term) : summed_out) : summed_out;
      }
      total += ~view_.valid ? (lanes_at(view_.valid, v) ? term : Floats{}) : term;
    }
    return total;
  }

  const Draw job_;
  PatchView view_;
  UnitReader<Unit> own_, base_;
  Unit before_[kVectors], after_[kVectors];
  const Unit* const drawn_;
  Row drawn_scale_ = {}, constant_;
  const bool by_row_;
  float beta_before_, beta_after_;
};

bool draw_real(const Draw& job) {
  return with_unit(job.patch.layer->kind,
                   [&](auto tag) { return RealBand<typename decltype(tag)::Type>(job).run(); });
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
