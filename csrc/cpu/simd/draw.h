// From a patch's sums to its new state, with the annealing increment on the way.
//
// Annealing tracks the law of the odd layers with the even ones summed out. A step draws the odd
// layers at beta_before and adds the change in their own potential; then it adds the change in each
// even unit's log-partition function, and draws the even layers at beta_after. Tempering weighs in
// the same way, against the beta of the partner rung, but draws the even layers in a second pass
// that follows the swaps.
#pragma once

#include "cpu/simd/noise.h"
#include "cpu/simd/patch.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// The units of a row that are clamped, and those that are to be drawn.
struct Roles {
  uint64_t held, free;
};

FASTRBM_INLINE float drawn_beta(const Draw& job, const Seat& seat) {
  return job.log_weights && !job.odd ? seat.beta_after : seat.beta_before;
}

// The sum of softplus(after(v)) - softplus(before(v)) over an even number of vectors.
template <class Before, class After>
FASTRBM_INLINE Floats softplus_change(Before before, After after, int vectors = kVectors) {
  // softplus(a) = max(a, 0) + log(1 + exp(-|a|)), and the logarithms merge into one.
  Floats linear = {}, numerator = splat(1.0f), denominator = splat(1.0f);
  for (int first = 0; first < vectors; first += kInStep / 2) {
    Floats small[kInStep];
    FASTRBM_UNROLL
    for (int i = 0; i < kInStep; i += 2) {
      const int v = first + i / 2;
      const Floats from = before(v), to = after(v);
      linear += max(to, Floats{}) - max(from, Floats{});
      small[i] = minus_abs(to), small[i + 1] = minus_abs(from);
    }
    exp_each(small);
    FASTRBM_UNROLL
    for (int i = 0; i < kInStep; i += 2) {
      numerator = fma(numerator, small[i], numerator);
      denominator = fma(denominator, small[i + 1], denominator);
    }
  }
  return linear + log(numerator / denominator);
}

// Each of the functions for a row returns a vector that is NaN somewhere if it failed.
FASTRBM_INLINE Floats add_to_log_weight(const Draw& job, const Seat& seat, Floats change) {
  job.log_weights[seat.replica] += sum_lanes(change);
  return change * 0.0f;
}

template <bool HasBase>
FASTRBM_INLINE Floats draw_bernoulli_row(const Draw& job, PatchView& view, const Seat& seat,
                                         Roles roles, const Row& field,
                                         const Words (&words)[kVectors]) {
  const Span bias = view.location(seat.row), scale = view.scale(seat.row);
  const Span base = HasBase ? view.base_location(seat.row) : bias;
  const bool weighs = HasBase && job.log_weights;
  Row slope;
  if constexpr (HasBase) {
    FASTRBM_UNROLL
    for (int v = 0; v < kVectors; ++v) slope[v] = fma(scale[v], field[v], bias[v]) - base[v];
  }
  Floats check = {};
  uint64_t on = 0;
  if (!HasBase || !job.weigh_only) {
    const Floats beta = splat(drawn_beta(job, seat));
    FASTRBM_UNROLL
    for (int first = 0; first < kVectors; first += kInStep) {
      Floats odds[kInStep];
      FASTRBM_UNROLL
      for (int i = 0, v = first; i < kInStep; ++i, ++v) {
        odds[i] =
            limited(HasBase ? -fma(beta, slope[v], base[v]) : -fma(scale[v], field[v], bias[v]));
      }
      if (~roles.free) {
        FASTRBM_UNROLL
        for (int i = 0; i < kInStep; ++i)
          odds[i] = lanes_at(roles.free, first + i) ? odds[i] : Floats{};
      }
      exp_each(odds);
      FASTRBM_UNROLL
      for (int i = 0, v = first; i < kInStep; ++i, ++v) {
        check += odds[i];
        const FiringTest<Floats> test = firing_test(to_floats(Ints(words[v] >> 8)), odds[i]);
        on |= bits_below(test.lhs, test.rhs) << (v * kLanes);
      }
    }
    on &= roles.free;
  }
  if (job.sinks.bits) {
    job.sinks.bits[seat.replica] = on;
    if (roles.held) {
      const Span given = view.state(seat.origin);
      job.sinks.bits[seat.replica] |=
          roles.held & bits_where([&](int v) { return given[v] != 0.0f; });
    }
  }

  Floats change = {};
  if (job.sinks.output || job.sinks.values || (weighs && (job.odd || roles.held))) {
    Row x;
    for (int v = 0; v < kVectors; ++v) x[v] = lanes_at(on, v) ? splat(1.0f) : Floats{};
    view.restore_held(seat, roles.held, x);
    view.emit(job.sinks, seat, x, scale);
    if (weighs && job.odd) {
      for (int v = 0; v < kVectors; ++v) change = fma(bias[v] - base[v], x[v], change);
    } else if (weighs && roles.held) {
      for (int v = 0; v < kVectors; ++v)
        change += lanes_at(roles.held, v) ? slope[v] * x[v] : Floats{};
    }
    change *= seat.beta_after - seat.beta_before;
  }
  if (!weighs) return check;
  if (!job.odd) {
    for (int v = 0; ~roles.free && v < kVectors; ++v) {
      slope[v] = lanes_at(roles.free, v) ? slope[v] : Floats{};
    }
    const Floats before = splat(seat.beta_before), after = splat(seat.beta_after);
    change += softplus_change([&](int v) { return fma(before, slope[v], base[v]); },
                              [&](int v) { return fma(after, slope[v], base[v]); });
  }
  return check + add_to_log_weight(job, seat, change);
}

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

// Swaps shuffle the replicas, so the hardware cannot tell whose sums come next.
FASTRBM_INLINE void prefetch_sums(const Draw& job, const Seat& seat) {
  for (int i = 0; i < job.n_inflows; ++i) {
    const float* sums = static_cast<const float*>(job.inflows[i].sums) + seat.replica * kTile;
    for (int line = 0; line < kTile; line += 16) __builtin_prefetch(sums + line);
  }
}

// `MayHaveBase` spares plain Bernoulli sweeps, the fastest, from asking at every row.
template <Kind UnitKind, bool MayHaveBase>
bool draw_patch(const Draw job) {
  PatchView view(job.patch);
  GaussianRow units;
  const int64_t rows = job.patch.rows;
  const bool seated = MayHaveBase && job.seats;
  const auto seat_of = [&](int64_t r) {
    return seated ? job.seats[r] : Seat{r, r, r, job.beta_before, job.beta_after};
  };
  Floats check = {};
  for (int64_t first = 0; first < rows; first += kNoiseRows) {
    Words words[kNoiseRows][kVectors];
    if (!MayHaveBase || !job.weigh_only) {
      int64_t counters[kNoiseRows];
      for (int i = 0; i < kNoiseRows; ++i) {
        counters[i] = job.patch.first_row + seat_of(smaller(first + i, rows - 1)).row;
      }
      random_words(job.key, job.patch.tile, counters, words);
    }
    for (int64_t r = first; r < smaller(first + kNoiseRows, rows); ++r) {
      const Seat seat = seat_of(r);
      if (seated) prefetch_sums(job, job.seats[smaller(r + 2, rows - 1)]);
      const uint64_t held = view.held(seat.row);
      const Roles roles = {held, view.valid & ~held};
      Row field;
      view.gather(job.inflows, job.n_inflows, seat, field);
      if constexpr (UnitKind == Kind::kBernoulli) {
        check += draw_bernoulli_row<MayHaveBase>(job, view, seat, roles, field, words[r - first]);
      } else {
        check += draw_gaussian_row(job, view, seat, roles, field, words[r - first], units);
      }
    }
  }
  return !bits_of(check != check);
}

bool draw(const Draw& job) {
  const Layer& layer = *job.patch.layer;
  if (layer.kind == Kind::kGaussian) return draw_patch<Kind::kGaussian, true>(job);
  return layer.base_location.data ? draw_patch<Kind::kBernoulli, true>(job)
                                  : draw_patch<Kind::kBernoulli, false>(job);
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
