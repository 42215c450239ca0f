// Drawing and weighing a patch of Gaussian units.
#pragma once

#include "cpu/simd/draw.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// A row's Gaussian units at its two betas. These take divisions, a root and a logarithm, so they
// are kept for as long as the rows share their parameters and betas: for a whole rung, at least.
class GaussianRow {
 public:
  FASTRBM_INLINE void move_to(const Draw& job, PatchView& view, const Seat& seat) {
    if (shared_ && seat.beta_before == beta_before_ && seat.beta_after == beta_after_) return;
    const Layer& layer = view.layer;
    shared_ = !(layer.location.n_axes || layer.variance.n_axes || layer.scale.n_axes ||
                layer.base_location.n_axes || layer.base_variance.n_axes);
    beta_before_ = seat.beta_before, beta_after_ = seat.beta_after;
    const int64_t r = seat.row;
    const Span mean = view.location(r), variance = view.variance(r), scale = view.scale(r);
    const Span base_mean = view.base_location(r), base_variance = view.base_variance(r);
    drawn = job.log_weights && !job.odd ? after : before;
    for (int v = 0; v < kVectors; ++v) {
      const Unit unit = {mean[v], variance[v], scale[v]};
      before[v] = layer.base_variance.data
                      ? tempered(unit, base_mean[v], base_variance[v], beta_before_, job.odd)
                      : unit;
      if (job.log_weights) {
        after[v] = tempered(unit, base_mean[v], base_variance[v], beta_after_, job.odd);
        // The two sides of a swap have opposite ratios, which cancel.
        half_log_ratio[v] =
            job.seats || job.odd ? Floats{} : 0.5f * log(after[v].variance / before[v].variance);
      }
      if (job.weigh_only) continue;
      deviation[v] = sqrt(drawn[v].variance);
      drawn_scale[v] = drawn[v].scale;
    }
  }

  using Unit = GaussianUnit<Floats>;
  Unit before[kVectors], after[kVectors];
  const Unit* drawn;
  Row deviation, drawn_scale, half_log_ratio;

 private:
  bool shared_ = false;
  float beta_before_, beta_after_;
};

// Returns a vector that is NaN somewhere if it failed.
FASTRBM_INLINE Floats draw_gaussian_row(const Draw& job, PatchView& view, const Seat& seat,
                                        Roles roles, const Row& field,
                                        const Words (&words)[kVectors], GaussianRow& units) {
  units.move_to(job, view, seat);
  Row x = {};
  Floats check = {};
  if (!job.weigh_only) {
    const float beta = drawn_beta(job, seat);
    standard_normals(words, x);
    for (int v = 0; v < kVectors; ++v) {
      const GaussianRow::Unit& unit = units.drawn[v];
      x[v] = fma(units.deviation[v], x[v], unit.expectation(beta * unit.scale * field[v]));
      if (~roles.free) x[v] = lanes_at(roles.free, v) ? x[v] : Floats{};
      check = fma(x[v], Floats{}, check);
    }
  }
  view.restore_held(seat, roles.held, x);
  view.emit(job.sinks, seat, x, {reinterpret_cast<const float*>(units.drawn_scale)});
  if (!job.log_weights) return check;

  Floats change = {};
  for (int v = 0; v < kVectors; ++v) {
    const GaussianRow::Unit &before = units.before[v], &after = units.after[v];
    Floats term = {};
    if (job.odd || roles.held) term = before.potential(x[v]) - after.potential(x[v]);
    if (!job.odd) {
      const Floats from = seat.beta_before * before.scale * field[v];
      const Floats to = seat.beta_after * after.scale * field[v];
      const Floats summed_out =
          (after.log_tilt(to) - before.log_tilt(from)) + units.half_log_ratio[v];
      term = roles.held ? (lanes_at(roles.held, v) ? fma(to - from, x[v], term) : summed_out)
                        : summed_out;
    }
    change += ~view.valid ? (lanes_at(view.valid, v) ? term : Floats{}) : term;
  }
  return check + add_to_log_weight(job, seat, change);
}

bool draw_gaussian(const Draw job) {
  PatchView view(job.patch);
  GaussianRow units;
  Floats check = {};
  for (int64_t first = 0; first < job.patch.rows; first += kNoiseRows) {
    Words words[kNoiseRows][kVectors];
    if (!job.weigh_only) words_of(job, first, words);
    for (int64_t r = first; r < smaller(first + kNoiseRows, job.patch.rows); ++r) {
      const Seat seat = seat_of(job, r);
      prefetch_sums(job, r + 2);
      const uint64_t held = view.held(seat.row);
      Row field;
      view.gather(job.inflows, job.n_inflows, seat, field);
      check += draw_gaussian_row(job, view, seat, {held, view.valid & ~held}, field,
                                 words[r - first], units);
    }
  }
  return !bits_of(check != check);
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
