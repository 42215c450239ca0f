// From a patch's sums to the means of its free units: half a sweep of mean field.
#pragma once

#include "cpu/simd/units.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// In place. Exactly 0 and 1 beyond the limit, so that an infinite bias fixes its unit.
FASTRBM_INLINE void sigmoid_each(Floats* logits) {
  Floats odds[kInStep];
  FASTRBM_UNROLL
  for (int i = 0; i < kInStep; ++i) odds[i] = limited(-logits[i]);
  exp_each(odds);
  FASTRBM_UNROLL
  for (int i = 0; i < kInStep; ++i) {
    logits[i] = logits[i] < -kLogitLimit ? Floats{} : 1.0f / (1.0f + odds[i]);
  }
}

// Rows go through each stage this many at a time, with only the vectors that hold units. So the
// exponentials of a narrow layer are taken in step across rows.
constexpr int kRelaxedRows = 16;

// `of_row(r)` gives a function of a vector's number, scale and field. `finish` makes means of a
// band of its results, and may write kInStep vectors beyond them.
struct BitMeans {
  FASTRBM_INLINE explicit BitMeans(const Patch& patch) : view(patch) {}

  FASTRBM_INLINE auto of_row(int64_t r) {
    return [bias = view.bias(r)](int v, Floats scale, Floats field) {
      return fma(scale, field, bias[v]);
    };
  }

  FASTRBM_INLINE void finish(Floats* x, Floats* end) const {
    if (view.layer.kind == Kind::kSpin) {
      for (; x < end; ++x) *x = tanh(*x);
      return;
    }
    for (int i = 0; i < kInStep; ++i) end[i] = Floats{};
    for (; x < end; x += kInStep) sigmoid_each(x);
  }

  DiscreteView view;
};

template <class Unit>
struct RealMeans {
  FASTRBM_INLINE explicit RealMeans(const Patch& patch)
      : view(patch), units(view.layer.parameters, patch) {}

  FASTRBM_INLINE auto of_row(int64_t r) {
    return [row = units(r)](int v, Floats scale, Floats field) {
      return row.at(v).mean(scale * field);
    };
  }

  FASTRBM_INLINE void finish(Floats*, Floats*) const {}

  PatchView view;
  UnitReader<Unit> units;
};

// If the number of `Vectors` that hold units is not given as 0, the loops over a row vanish.
template <class Means, int Vectors>
bool relax_rows(const Draw& job) {
  Means kind(job.patch);
  PatchView& view = kind.view;
  const int vectors = Vectors ? Vectors : view.vectors, inflows = job.n_inflows;
  const Span one{static_cast<const float*>(job.inflows[0].sums)};
  const Span other{static_cast<const float*>(job.inflows[1].sums)};
  const Sinks sinks = job.sinks;
  const int64_t rows = job.patch.rows;
  Floats check = {};
  Floats means[kRelaxedRows * kVectors + kInStep];
  for (int64_t first = 0; first < rows; first += kRelaxedRows) {
    const int64_t end = smaller(first + kRelaxedRows, rows);
    Floats* x = means;
    for (int64_t r = first; r < end; ++r, x += vectors) {
      const Span scale = view.scale(r);
      const auto mean = kind.of_row(r);
      for (int v = 0; v < vectors; ++v) {
        Floats field = one[r * kVectors + v];
        if (inflows > 1) field += other[r * kVectors + v];
        x[v] = mean(v, scale[v], field);
      }
    }
    kind.finish(means, x);
    x = means;
    for (int64_t r = first; r < end; ++r, x += vectors) {
      if (const uint64_t held = view.held(r)) {
        // Lanes beyond the last unit take the state's padding, which is finite.
        const Span given = view.leading_state(r);
        for (int v = 0; v < vectors; ++v) x[v] = lanes_at(held | ~view.valid, v) ? given[v] : x[v];
      }
      const Span scale = view.scale(r);
      Floats total = {};
      for (int v = 0; v < vectors; ++v) {
        total += x[v] * 0.0f;
        if (sinks.values) write(sinks.values + r * kTile + v * kLanes, x[v] * scale[v]);
      }
      check += total;
      if (sinks.output) view.output(r, x);
    }
  }
  return !bits_of(check != check);
}

// The same bits for uniform Bernoulli units that reach into the last of `Vectors`, in one pass
// through the registers.
template <int Vectors>
bool relax_bits(const Draw& job) {
  constexpr int kRows = Vectors % kInStep == 0 ? 1 : Vectors % 2 ? kInStep : kInStep / 2;
  DiscreteView view(job.patch);
  const Span bias = view.bias(0), scale = view.scale(0);
  const Span one{static_cast<const float*>(job.inflows[0].sums)};
  const Span other{job.n_inflows > 1 ? static_cast<const float*>(job.inflows[1].sums) : nullptr};
  const Sinks sinks = job.sinks;
  const int64_t rows = job.patch.rows, pitch = view.layer.units;
  const int ragged = view.width % kLanes;
  float* const out = view.layer.out + job.patch.first_row * pitch + job.patch.tile * kTile;
  Floats check = {};
  for (int64_t first = 0; first < rows; first += kRows) {
    Floats x[kRows * Vectors];
    const auto each = [&](auto work) __attribute__((always_inline)) {
      FASTRBM_UNROLL
      for (int i = 0; i < kRows * Vectors; ++i)
        work(x[i], smaller(first + i / Vectors, rows - 1), i % Vectors);
    };
    each([&](Floats& to, int64_t r, int v) { to = one[r * kVectors + v]; });
    if (other.data) each([&](Floats& to, int64_t r, int v) { to += other[r * kVectors + v]; });
    each([&](Floats& to, int64_t, int v) { to = fma(scale[v], to, bias[v]); });
    FASTRBM_UNROLL
    for (int i = 0; i < kRows * Vectors; i += kInStep) sigmoid_each(x + i);
    Floats total = {};
    each([&](Floats mean, int64_t, int) { total += mean; });
    check += total * 0.0f;
    if (sinks.values) {
      each([&](Floats mean, int64_t r, int v) {
        write(sinks.values + r * kTile + v * kLanes, mean * scale[v]);
      });
    }
    if (!sinks.output) continue;
    each([&](Floats mean, int64_t r, int v) {
      float* to = out + r * pitch + v * kLanes;
      v + 1 < Vectors || !ragged ? write(to, mean) : write_first(to, mean, ragged);
    });
  }
  return !bits_of(check != check);
}

// The same bits again. A lone row's tiles lie end to end in its sums and in its sinks.
bool relax_lone(const Draw& job, int64_t tiles) {
  const Span bias{job.patch.layer->parameters[0].data};
  const Span one{static_cast<const float*>(job.inflows[0].sums)};
  const Span other{job.n_inflows > 1 ? static_cast<const float*>(job.inflows[1].sums) : nullptr};
  float *const values = job.sinks.values, *const out = job.patch.layer->out;
  static_assert(kVectors % kInStep == 0);
  Floats check = {};
  for (int64_t first = 0; first < tiles * kVectors; first += kInStep) {
    Floats x[kInStep];
    FASTRBM_UNROLL
    for (int i = 0; i < kInStep; ++i)
      x[i] = (other.data ? one[first + i] + other[first + i] : one[first + i]) + bias[first + i];
    sigmoid_each(x);
    FASTRBM_UNROLL
    for (int i = 0; i < kInStep; ++i) {
      check += x[i];
      if (values) write(values + (first + i) * kLanes, x[i]);
      if (job.sinks.output) write(out + (first + i) * kLanes, x[i]);
    }
  }
  return !bits_of(check != check);
}

// Passes on a patch that every row holds.
void copy_held(const Draw& job) {
  PatchView view(job.patch);
  for (int64_t r = 0; r < job.patch.rows; ++r) {
    view.prefetch_state(r + kRowsAhead);
    const Span given = view.leading_state(r), scale = view.scale(r);
    Row x;
    FASTRBM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v == view.vectors) break;
      x[v] = given[v];
      if (job.sinks.values) write(job.sinks.values + r * kTile + v * kLanes, x[v] * scale[v]);
    }
    if (job.sinks.output) view.output(r, x);
  }
}

template <class Means>
bool relax_any(const Draw& job, int width) {
  return (width <= kLanes       ? relax_rows<Means, 1>
          : width <= 2 * kLanes ? relax_rows<Means, 2>
                                : relax_rows<Means, 0>)(job);
}

bool relax(const Draw& job) {
  if (job.n_inflows == 0) return copy_held(job), true;
  const Layer& layer = *job.patch.layer;
  const int width = width_of(layer, job.patch.tile);
  if (layer.kind == Kind::kBernoulli && layer.is_uniform()) {
    const int vectors = (width + kLanes - 1) / kLanes;
    if (vectors == kVectors) return relax_bits<kVectors>(job);
    if (vectors == kVectors / 4 * 3) return relax_bits<kVectors / 4 * 3>(job);
    if (vectors == kVectors / 2) return relax_bits<kVectors / 2>(job);
    if (vectors == kVectors / 4) return relax_bits<kVectors / 4>(job);
  }
  if (!layer.is_real()) return relax_any<BitMeans>(job, width);
  return with_unit(layer.kind, [&](auto tag) {
    return relax_any<RealMeans<typename decltype(tag)::Type>>(job, width);
  });
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
