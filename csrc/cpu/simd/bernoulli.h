// Drawing and weighing a patch of Bernoulli units or spins. A spin's log-odds are twice its field.
//
// From its sum to its bit, a unit is one chain of some eighty cycles, and a processor's window
// holds few of those. So a band of rows goes through one short stage at a time.
#pragma once

#include "cpu/simd/coarse.h"
#include "cpu/simd/draw.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

constexpr int kBandRows = 8;

// `HasBase` spares plain sweeps, the fastest, from asking at every row.
template <bool HasBase>
class BernoulliBand {
 public:
  FASTRBM_INLINE explicit BernoulliBand(const Draw& job)
      : job_(job),
        view_(job.patch),
        vectors_(view_.vectors),
        spins_(view_.layer.kind == Kind::kSpin) {
    const Layer& layer = view_.layer;
    const Inflow& inflow = job.inflows[0];
    simple_ = job.n_inflows == 1 && inflow.quantum && !inflow.origin && !inflow.row_scale.data &&
              layer.is_uniform();
    // The quantum is a power of two, so folding the scale into it rounds nothing.
    for (int v = 0; simple_ && v < kVectors; ++v)
      gains_[v] = fine_gain(v), biases_[v] = view_.bias(0)[v];
    if (job.coarse.grid) take_coarse_sums(*job.coarse.grid);
  }

  // False if a free unit had no distribution.
  FASTRBM_INLINE bool run() {
    const bool weighs = HasBase && job_.log_weights, draws = !HasBase || !job_.weigh_only;
    for (first_ = 0; first_ < job_.patch.rows; first_ += kBandRows) {
      rows_ = int(smaller(kBandRows, job_.patch.rows - first_));
      find_logits(draws);
      if (draws) fire();
      if (weighs && !job_.odd) weigh_free_units();
      for (int i = 0; i < rows_; ++i)
        finish(i, draws ? on_[i] & view_.valid & ~held_[i] : 0, weighs);
    }
    return !bits_of(check_ != check_);
  }

 private:
  FASTRBM_INLINE Seat seat(int i) const {
    return HasBase ? seat_of(job_, first_ + i) : Seat{first_ + i, first_ + i, first_ + i, 1, 1};
  }

  FASTRBM_INLINE Floats fine_gain(int v) {
    return Span{job_.inflows[0].quantum}[v] * view_.scale(0)[v];
  }

  void take_coarse_sums(const CoarseGrid& grid) {
    for (int v = 0; v < kVectors; ++v) {
      const Floats gain = abs(gains_[v]), bias = abs(biases_[v]);
      // Either way to a logit rounds a few numbers of this size. A sum's part is below 4096, so
      // beside a larger bias both ways give a certain unit.
      const Floats size = 0x1p31f * gain +
                          (HasBase ? bias + abs(view_.base_bias(0)[v]) : min(bias, splat(8192.0f)));
      const Floats error = gain * Span{grid.radius}[v] + 0x1p-20f * size;
      margins_[v] = exp_unlimited((spins_ ? error + error : error) + 1e-5f);
      biases_[v] = fma(gains_[v], Span{grid.centre}[v], biases_[v]);
      gains_[v] *= Span{grid.step}[v];
    }
  }

  FASTRBM_INLINE void find_logits(bool draws) {
    for (int i = 0; i < rows_; ++i) {
      const Seat own = seat(i);
      if constexpr (HasBase) prefetch_sums(job_, first_ + i + kBandRows);
      Row logits;
      if (simple_) {
        const Span sums{static_cast<const float*>(job_.inflows[0].sums) + own.replica * kTile};
        FASTRBM_UNROLL
        for (int v = 0; v < kVectors; ++v)
          logits[v] = fma(gains_[v], to_floats(Ints(sums[v])), biases_[v]);
        held_[i] = 0;
      } else {
        view_.gather(job_.inflows, job_.n_inflows, own, logits);
        const Span bias = view_.bias(own.row), scale = view_.scale(own.row);
        FASTRBM_UNROLL
        for (int v = 0; v < kVectors; ++v) logits[v] = fma(scale[v], logits[v], bias[v]);
        held_[i] = view_.held(own.row);
      }
      if constexpr (HasBase) {
        const Span base = view_.base_bias(own.row);
        const Floats beta = splat(drawn_beta(job_, own));
        FASTRBM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          logits[v] = fma(beta, slopes_[i][v] = logits[v] - base[v], base[v]);
        }
      }
      if (!draws) continue;
      for (int v = 0; spins_ && v < kVectors; ++v) logits[v] += logits[v];
      // The next row overwrites the vectors that hold no unit.
      Floats* odds = odds_ + i * vectors_;
      FASTRBM_UNROLL
      for (int v = 0; v < kVectors; ++v) odds[v] = limited(-logits[v]);
      // What is not drawn may be NaN. Missing units are so only if their neighbours' state is.
      for (int v = 0; held_[i] && v < kVectors; ++v)
        odds[v] = lanes_at(held_[i], v) ? Floats{} : odds[v];
    }
  }

  FASTRBM_INLINE void fire() {
    const int count = rows_ * vectors_;
    for (int i = 0; i < kVectors + kInStep; ++i) odds_[count + i] = Floats{};
    Floats check = {};
    for (int first = 0; first < count; first += kInStep) {
      Floats(&odds)[kInStep] = reinterpret_cast<Floats(&)[kInStep]>(odds_[first]);
      exp_each(odds);
      check += (odds[0] + odds[1]) + (odds[2] + odds[3]);
    }
    check_ += check * 0.0f;
    for (int first = 0; first < rows_; first += kNoiseRows) {
      Words words[kNoiseRows][kVectors];
      words_of(job_, first_ + first, words);
      FASTRBM_UNROLL
      for (int i = 0; i < kNoiseRows; ++i) {
        const Floats* odds = odds_ + (first + i) * vectors_;
        if (job_.coarse.grid) {
          if (first + i < rows_) on_[first + i] = fire_or_settle(first + i, words[i], odds);
          continue;
        }
        uint64_t on = 0;
        FASTRBM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const FiringTest<Floats> test = firing_test(to_floats(Ints(words[i][v] >> 8)), odds[v]);
          on |= bits_below(test.lhs, test.rhs) << (v * kLanes);
        }
        on_[first + i] = on;
      }
    }
  }

  // Draws a row from odds that are right only to within the margins.
  FASTRBM_INLINE uint64_t fire_or_settle(int i, const Words (&words)[kVectors],
                                         const Floats* odds) {
    uint64_t on = 0, maybe = 0;
    FASTRBM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const FiringTest<Floats> test = firing_test(to_floats(Ints(words[v] >> 8)), odds[v]);
      on |= bits_below(test.lhs * margins_[v], test.rhs) << (v * kLanes);
      maybe |= bits_below(test.lhs, test.rhs * margins_[v]) << (v * kLanes);
    }
    for (uint64_t left = maybe & ~on & view_.valid; left; left &= left - 1) {
      const int column = __builtin_ctzll(left);
      on |= uint64_t(fires(seat(i), column, words[column / kLanes])) << column;
    }
    return on;
  }

  // Draws one unit from its exact sum, by the very operations that exact sums go through.
  __attribute__((noinline)) bool fires(const Seat& own, int column, Words words) {
    const Inflow& inflow = job_.inflows[0];
    const uint32_t coarse = static_cast<const uint32_t*>(inflow.sums)[own.replica * kTile + column];
    const Ints sum = Ints{} + exact_sum(job_.coarse, own.replica, column, coarse);
    const int v = column / kLanes;
    Floats logit = fma(fine_gain(v), to_floats(sum), view_.bias(0)[v]);
    if constexpr (HasBase) {
      const Floats base = view_.base_bias(0)[v];
      logit = fma(splat(drawn_beta(job_, own)), logit - base, base);
    }
    const Floats odds = exp(limited(-(spins_ ? logit + logit : logit)));
    const FiringTest<Floats> test = firing_test(to_floats(Ints(words >> 8)), odds);
    return bits_below(test.lhs, test.rhs) >> column % kLanes & 1;
  }

  // Finds the change in the log-partition functions of an even layer.
  FASTRBM_INLINE void weigh_free_units() {
    Floats ratios[kBandRows];
    for (int i = 0; i < rows_; ++i) {
      const Seat own = seat(i);
      const Span base = view_.base_bias(own.row);
      const auto logit = [&](float beta) {
        return [&, beta](int v) {
          const Floats slope =
              held_[i] ? (lanes_at(held_[i], v) ? Floats{} : slopes_[i][v]) : slopes_[i][v];
          const Floats field = fma(splat(beta), slope, base[v]);
          return spins_ ? field + field : field;
        };
      };
      const SoftplusChange change =
          softplus_change(logit(own.beta_before), logit(own.beta_after), vectors_);
      changes_[i] = change.linear, ratios[i] = change.ratio;
      // log(2 cosh(a)) = softplus(2a) - a
      for (int v = 0; spins_ && v < vectors_; ++v) {
        changes_[i] -=
            lanes_at(held_[i], v) ? Floats{} : (own.beta_after - own.beta_before) * slopes_[i][v];
      }
    }
    for (int i = 0; i < rows_; ++i) changes_[i] += log(ratios[i]);
  }

  FASTRBM_INLINE void finish(int i, uint64_t on, bool weighs) {
    const Seat own = seat(i);
    const Sinks& sinks = job_.sinks;
    const uint64_t held = held_[i];
    if (sinks.bits) {
      sinks.bits[own.replica] = on;
      if (held) {
        const Span given = view_.state(own.origin);
        sinks.bits[own.replica] |= held & bits_where([&](int v) { return given[v] > 0.0f; });
      }
    }
    Floats change = {};
    if (sinks.output || sinks.values || (weighs && (job_.odd || held))) {
      Row x;
      for (int v = 0; v < kVectors; ++v)
        x[v] = lanes_at(on, v) ? splat(1.0f) : splat(spins_ ? -1.0f : 0.0f);
      view_.restore_held(own, held, x);
      view_.emit(sinks, own, x, view_.scale(own.row));
      if (weighs && job_.odd) {
        const Span bias = view_.bias(own.row), base = view_.base_bias(own.row);
        for (int v = 0; v < kVectors; ++v) change = fma(bias[v] - base[v], x[v], change);
      } else if (weighs && held) {
        for (int v = 0; v < kVectors; ++v)
          change += lanes_at(held, v) ? slopes_[i][v] * x[v] : Floats{};
      }
      change *= own.beta_after - own.beta_before;
    }
    if (weighs) check_ += add_to_log_weight(job_, own, job_.odd ? change : change + changes_[i]);
  }

  const Draw job_;
  DiscreteView view_;
  const int vectors_;  // that hold units
  const bool spins_;
  bool simple_;  // the logits are `gains_` times the integer sums, plus `biases_`
  int64_t first_;
  int rows_;
  Row gains_, biases_;
  Row margins_;            // factors on the odds of coarse sums
  Row slopes_[kBandRows];  // of the logits in beta
  Floats odds_[(kBandRows + 1) * kVectors + kInStep], changes_[kBandRows], check_ = {};
  uint64_t held_[kBandRows], on_[kBandRows];
};

bool draw_bernoulli(const Draw& job) {
  if (job.patch.layer->has_base()) return BernoulliBand<true>(job).run();
  return BernoulliBand<false>(job).run();
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
