// Drawing and weighing a patch of real units.
#pragma once

#include "cpu/simd/draw.h"
#include "cpu/simd/units.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// An initialiser may become a string instruction, which takes long to start.
FASTRBM_INLINE void clear(Row& x) {
  FASTRBM_UNROLL
  for (int v = 0; v < kVectors; ++v) x[v] = Floats{};
}

template <class Unit>
class RealBand {
 public:
  FASTRBM_INLINE explicit RealBand(const Draw& job)
      : job_(job),
        view_(job.patch),
        own_(view_.layer.parameters, job.patch),
        base_(view_.layer.base, job.patch),
        by_row_(view_.layer.varies_by_row()),
        widths_by_row_(view_.layer.varies_by_row(Unit::kPositive)),
        has_constants_(job.log_weights && !job.odd && !job.seats) {
    clear(drawn_scale_);
  }

  // False if a free unit had no distribution.
  FASTRBM_INLINE bool run() {
    Floats check = {};
    for (int64_t first = 0; first < job_.patch.rows; first += kNoiseRows) {
      Words words[kNoiseRows][kVectors];
      if (!job_.weigh_only) words_of(job_, first, words);
      for (int64_t r = first; r < smaller(first + kNoiseRows, job_.patch.rows); ++r) {
        const Seat seat = seat_of(job_, r);
        prefetch_sums(job_, r + 2);
        const bool moved =
            r == 0 || seat.beta_before != beta_before_ || seat.beta_after != beta_after_;
        if (moved || by_row_) move_to(seat);
        if (has_constants_ && (moved || widths_by_row_)) find_constants();
        const uint64_t held = view_.held(seat.row);
        Row field, x;
        view_.gather(job_.inflows, job_.n_inflows, seat, field);
        clear(x);
        if (!job_.weigh_only) check += draw(seat, view_.valid & ~held, field, words[r - first], x);
        view_.restore_held(seat, held, x);
        view_.emit(job_.sinks, seat, x, {reinterpret_cast<const float*>(drawn_scale_)});
        if (job_.log_weights) check += add_to_log_weight(job_, seat, change(seat, held, field, x));
      }
    }
    return !bits_of(check != check);
  }

 private:
  // Finds the units at a row's two betas. That takes divisions and roots, so they are kept for as
  // long as the rows share their parameters and betas: for a whole rung, at least.
  FASTRBM_INLINE void move_to(const Seat& seat) {
    beta_before_ = seat.beta_before, beta_after_ = seat.beta_after;
    const UnitSpan<Unit> own = own_(seat.row), base = base_(seat.row);
    const Span scale = view_.scale(seat.row);
    if (!view_.layer.has_base()) {
      for (int v = 0; v < view_.vectors; ++v) keep(v, own.at(v, scale[v]));
      return;
    }
    const bool odd = job_.odd, weighs = job_.log_weights;
    const float beta = drawn_beta(job_, seat), other_beta = odd ? beta_after_ : beta_before_;
    for (int v = 0; v < view_.vectors; ++v) {
      const Unit end = own.at(v, scale[v]);
      keep(v, base.towards(end, v, beta, odd));
      if (!weighs) continue;
      const Unit unit = base.towards(end, v, other_beta, odd);
      unit.parameters(other_[v]);
      other_scale_[v] = unit.scale;
    }
  }

  FASTRBM_INLINE void keep(int v, Unit unit) { drawn_[v] = unit, drawn_scale_[v] = unit.scale; }

  // The units at the beta at which none is drawn. They are kept as their parameters, so that what
  // only a draw needs is never worked out.
  FASTRBM_INLINE Unit other(int v) const { return Unit::of(other_[v], other_scale_[v]); }

  FASTRBM_INLINE void find_constants() {
    for (int v = 0; v < view_.vectors; ++v) constant_[v] = drawn_[v].log_constant_over(other(v));
  }

  // Returns a vector that is NaN somewhere if it failed.
  FASTRBM_INLINE Floats draw(const Seat& seat, uint64_t free, const Row& field,
                             const Words (&words)[kVectors], Row& x) const {
    static_assert(Unit::kNoise != Noise::kBits);
    const float beta = drawn_beta(job_, seat);
    const int vectors = view_.vectors;
    Row normals;
    if (Unit::kNoise == Noise::kNormal) standard_normals(words, normals);
    Floats check = {};
    for (int v = 0; v < vectors; ++v) {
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
    const bool odd = job_.odd;
    Floats total = {};
    for (int v = 0; v < view_.vectors; ++v) {
      Floats term;
      if (odd) {
        term = drawn_[v].energy(x[v]) - other(v).energy(x[v]);
      } else {
        const Unit before = other(v), &after = drawn_[v];
        const Floats from = seat.beta_before * before.scale * field[v];
        const Floats to = seat.beta_after * after.scale * field[v];
        term = after.log_varying(to) - before.log_varying(from);
        if (has_constants_) term += constant_[v];
        if (held) {
          const Floats own = before.energy(x[v]) - after.energy(x[v]);
          term = lanes_at(held, v) ? fma(to - from, x[v], own) : term;
        }
      }
      total += ~view_.valid ? (lanes_at(view_.valid, v) ? term : Floats{}) : term;
    }
    return total;
  }

  const Draw& job_;
  PatchView view_;
  UnitReader<Unit> own_, base_;
  Unit drawn_[kVectors];
  Floats other_[kVectors][Unit::kParameters];
  Row drawn_scale_, other_scale_, constant_;
  const bool by_row_, widths_by_row_;
  const bool has_constants_;  // Those of the two sides of a swap are opposite, and cancel.
  float beta_before_, beta_after_;
};

bool draw_real(const Draw& job) {
  return with_unit(job.patch.layer->kind,
                   [&](auto tag) { return RealBand<typename decltype(tag)::Type>(job).run(); });
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
