// Sums for a few rows, straight from the caller's weights. Packing would cost more than it saves.
//
// Memory is read in long runs, whichever way the weights lie. The order of additions depends on
// neither the other rows nor the span of tiles.
#pragma once

#include <type_traits>

#include "cpu/simd/vector.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// With four vectors to a row, the accumulators take three quarters of the registers.
constexpr int kPlaceRows = kRegisters * 3 / 16, kPlaceVectors = 4;

// The runs of weights that are read side by side. The hardware prefetches about twice as many.
constexpr int kRuns = 16;

// Fewer weights than this are near enough that asking ahead for them only slows a dot product.
constexpr int64_t kFetchedWeights = 1 << 22;

// The most sums that a thread keeps on its stack.
constexpr int64_t kOwnSums = 1 << 14;

FASTRBM_INLINE const float* value_at(const Source& source, int64_t row, int64_t unit) {
  return source.values + (uint64_t(unit) / kTile * source.rows + row) * kTile +
         uint64_t(unit) % kTile;
}

// Calls work(rows, first_row), with `rows` as a constant, until the rows are used up. Each band
// reads all the weights, so only the last is short.
template <int Rows, class Work>
FASTRBM_INLINE void in_bands(int64_t row, int64_t end, const Work& work) {
  for (; row + Rows <= end; row += Rows) work(std::integral_constant<int, Rows>(), row);
  if constexpr (Rows > 1) in_bands<Rows - 1>(row, end, work);
}

// Calls work(vectors, last) for at most `Most` vectors' worth of units, if there are any. `vectors`
// is a constant, and the last of those has `last` units.
template <int Most, class Work>
FASTRBM_INLINE void in_vectors(int units, const Work& work) {
  const int last = units - (Most - 1) * kLanes;
  if (last > 0) return work(std::integral_constant<int, Most>(), last);
  if constexpr (Most > 1) in_vectors<Most - 1>(units, work);
}

bool are_in_range(const float* from, int64_t stride, int64_t count, int64_t length) {
  // As integers, those are the least patterns but for -0, which adding zero turns into +0.
  Words most = {};
  for (int64_t i = 0; i < count; ++i) {
    const auto take = [&](Floats x) { most = Words(x + 0.0f) > most ? Words(x + 0.0f) : most; };
    int64_t k = 0;
    for (; k + kLanes <= length; k += kLanes) take(read<Floats>(from + i * stride + k));
    if (k < length) take(read_first(from + i * stride + k, length - k));
  }
  return !bits_of(most >= 0x7F800000u);
}

// Up to kRuns source units, each with its run of weights and its value in each of a few rows.
template <int Rows>
struct Runs {
  const float* weights;
  int64_t stride;
  const float* values;  // [row][64]
  uint32_t counted;     // a bit for each unit

  // The last vector has `width` units.
  template <int Vectors>
  FASTRBM_INLINE void add_to(float* sums, int64_t unit, int64_t width) const {
    Floats total[Rows][Vectors] = {};
    const auto add = [&](int k) __attribute__((always_inline)) {
      Floats run[Vectors];
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        run[v] =
            read_first(weights + k * stride + unit + v * kLanes, v + 1 < Vectors ? kLanes : width);
      }
      FASTRBM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats value = splat(values[r * kTile + k]);
        FASTRBM_UNROLL
        for (int v = 0; v < Vectors; ++v) total[r][v] = fma(value, run[v], total[r][v]);
      }
    };
    if (Rows * Vectors <= 2 && counted == (1u << kRuns) - 1) {
      // Finding the next unit would take longer than adding it.
      FASTRBM_UNROLL
      for (int k = 0; k < kRuns; ++k) add(k);
    } else {
      for (uint32_t left = counted; left; left &= left - 1) add(__builtin_ctz(left));
    }
    FASTRBM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* at = sums + r * kTile + v * kLanes;
        write(at, read<Floats>(at) + total[r][v]);
      }
    }
  }
};

// The same sums for a lone row, which only the memory holds back. It is fastest for eight runs at a
// time, each with a load of its own for the hardware to follow.
void add_long_runs(const Runs<1>& runs, int64_t first_unit, int64_t end_unit, float* sums) {
  constexpr int kSpan = 4096;
  alignas(64) float earlier[kSpan];
  const int count = __builtin_popcount(runs.counted);
  for (int64_t first = first_unit; first < end_unit; first += kSpan, sums += kSpan) {
    const int64_t units = smaller(kSpan, end_unit - first);
    uint32_t left = runs.counted;
    in_bands<kRuns / 2>(0, count, [&](auto band, int64_t done) __attribute__((always_inline)) {
      constexpr int size = decltype(band)::value;
      const float* weights[size];
      Floats values[size];
      FASTRBM_UNROLL
      for (int i = 0; i < size; ++i, left &= left - 1) {
        const int k = __builtin_ctz(left);
        weights[i] = runs.weights + k * runs.stride + first, values[i] = splat(runs.values[k]);
      }
      const auto add = [&](int64_t unit, int64_t width) __attribute__((always_inline)) {
        Floats total = done ? read<Floats>(earlier + unit) : Floats{};
        FASTRBM_UNROLL
        for (int i = 0; i < size; ++i)
          total = fma(values[i], read_first(weights[i] + unit, width), total);
        left ? write(earlier + unit, total) : write(sums + unit, read<Floats>(sums + unit) + total);
      };
      int64_t unit = 0;
      for (; unit + kLanes <= units; unit += kLanes) add(unit, kLanes);
      if (unit < units) add(unit, units - unit);
    });
  }
}

// Each source unit's weights are consecutive: add them up, scaled.
bool add_runs(const Source& source, const InPlace& job, int64_t first_unit, int64_t end_unit,
              float* sums) {
  const Product& product = job.product;
  const int64_t stride = product.strip.source_stride;
  // Sites gather their rows. For other units, a short run costs less than a mispredicted branch.
  const bool skips = product.strip.source->kind == Kind::kCategorical ||
                     (job.skips_zeros && product.strip.target->units >= kTile);
  bool good = true;
  for (int64_t first = product.first; first < product.end; first += kRuns) {
    const int count = int(smaller(kRuns, product.end - first));
    in_bands<kPlaceRows>(0, source.rows, [&](auto band, int64_t row) {
      constexpr int rows = decltype(band)::value;
      Runs<rows> runs = {product.strip.weights + first * stride, stride,
                         value_at(source, row, first), skips ? 0 : ~0u};
      for (int r = 0; skips && r < rows; ++r) {
        for (int k = 0; k < count; k += kLanes) {
          runs.counted |= bits_of(read<Floats>(runs.values + r * kTile + k) != 0.0f) << k;
        }
      }
      runs.counted &= (1u << count) - 1;
      if constexpr (rows == 1) {
        if (source.rows == 1 && end_unit - first_unit > 2 * kTile)
          return add_long_runs(runs, first_unit, end_unit, sums);
      }
      const auto at = [&](int64_t unit) {
        return sums + ((unit - first_unit) / kTile * source.rows + row) * kTile + unit % kTile;
      };
      int64_t unit = first_unit;
      for (; unit + kPlaceVectors * kLanes <= end_unit; unit += kPlaceVectors * kLanes) {
        runs.template add_to<kPlaceVectors>(at(unit), unit, kLanes);
      }
      const auto add_rest = [&](auto vectors, int last) __attribute__((always_inline)) {
        runs.template add_to<decltype(vectors)::value>(at(unit), unit, last);
      };
      in_vectors<kPlaceVectors>(int(end_unit - unit), add_rest);
    });
    const float* weights = product.strip.weights + first * stride + first_unit;
    if (job.screens) good &= are_in_range(weights, stride, count, end_unit - first_unit);
  }
  return good;
}

typedef float Four __attribute__((vector_size(16)));

// In each four lanes, the sums of neighbours there: first those of a, then those of b. Shuffles
// that stay within four lanes are the cheap ones.
template <int... I>
FASTRBM_INLINE Floats add_pairs(Floats a, Floats b, std::integer_sequence<int, I...>) {
  return shuffle<(I & ~3) + I % 2 * 2 + I % 4 / 2 * kLanes...>(a, b) +
         shuffle<(I & ~3) + I % 2 * 2 + I % 4 / 2 * kLanes + 1 ...>(a, b);
}

// The sum of each vector.
FASTRBM_INLINE Four sum_each(const Floats (&x)[4]) {
  const auto lanes = std::make_integer_sequence<int, kLanes>();
  const Floats parts = add_pairs(add_pairs(x[0], x[1], lanes), add_pairs(x[2], x[3], lanes), lanes);
  Four sums = {parts[0], parts[1], parts[2], parts[3]};
  FASTRBM_UNROLL
  for (int i = 4; i < kLanes; i += 4) {
    sums += Four{parts[i], parts[i + 1], parts[i + 2], parts[i + 3]};
  }
  return sums;
}

// The same sums as `add_dots` for a tile, from a source so short that it stays in registers. Its
// last vector has `width` units.
template <int Vectors>
FASTRBM_INLINE void add_short_dots(const float* values, const float* weights, int64_t stride,
                                   int width, const float* start, float* sums) {
  Floats source[Vectors];
  for (int v = 0; v < Vectors; ++v) source[v] = read<Floats>(values + v * kLanes);
  for (int unit = 0; unit < kTile; unit += 4) {
    Floats total[4] = {};
    FASTRBM_UNROLL
    for (int i = 0; i < 4; ++i, weights += stride) {
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Floats run = read_first(weights + v * kLanes, v + 1 < Vectors ? kLanes : width);
        total[i] = fma(source[v], run, total[i]);
      }
    }
    write(sums + unit, start ? read<Four>(start + unit) + sum_each(total) : sum_each(total));
  }
}

// Covers the whole tiles, if the source is short, and returns the first unit that is left.
int64_t add_short_tiles(const Source& source, const InPlace& job, int64_t first_unit,
                        int64_t end_unit, float* sums) {
  const Product product = job.product;
  const int64_t stride = product.strip.target_stride, depth = product.end - product.first;
  int64_t unit = first_unit;
  if (depth > kTile / 2 || job.screens) return unit;
  in_vectors<kVectors / 2>(int(depth), [&](auto vectors, int last) {
    for (int64_t at = 0; unit + kTile <= end_unit; unit += kTile) {
      for (int64_t row = 0; row < source.rows; ++row, at += kTile) {
        add_short_dots<decltype(vectors)::value>(
            value_at(source, row, product.first),
            product.strip.weights + unit * stride + product.first, stride, last,
            product.start ? product.start + at : nullptr, sums + at);
      }
    }
  });
  return unit;
}

// The same sums again for a lone row, whose weights come from memory. The hardware follows eight
// runs at a time better than it can be told to. It returns the first unit that is left.
int64_t add_long_dots(const Source& source, const Product& product, int64_t first_unit,
                      int64_t end_unit, float* sums) {
  const int64_t stride = product.strip.target_stride;
  int64_t unit = first_unit;
  for (; unit + 8 <= end_unit; unit += 8) {
    const float* weights = product.strip.weights + unit * stride;
    Floats total[2][4] = {};
    const auto add = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
      const Floats values = read<Floats>(source.values + k);
      FASTRBM_UNROLL
      for (int i = 0; i < 8; ++i) {
        Floats& sum = total[i / 4][i % 4];
        sum = fma(values, read_first(weights + i * stride + k, count), sum);
      }
    };
    int64_t k = product.first;
    for (; k + kLanes <= product.end; k += kLanes) add(k, kLanes);
    if (k < product.end) add(k, product.end - k);
    for (int half = 0; half < 2; ++half) {
      const int64_t at = unit - first_unit + 4 * half;
      const Four found = sum_each(total[half]);
      write(sums + at, product.start ? read<Four>(product.start + at) + found : found);
    }
  }
  return unit;
}

// Each target unit's weights are consecutive: take dot products.
bool add_dots(const Source& source, const InPlace& job, int64_t first_unit, int64_t end_unit,
              float* sums) {
  const Product& product = job.product;
  const bool fetches = source.units * product.strip.target->units >= kFetchedWeights;
  bool good = true;
  const bool lone = source.rows == 1 && product.end - product.first > kTile && !job.screens;
  int64_t unit = lone ? add_long_dots(source, product, first_unit, end_unit, sums)
                      : add_short_tiles(source, job, first_unit, end_unit, sums);
  for (; unit < end_unit; unit += kPlaceVectors) {
    const float* weights[kPlaceVectors];
    for (int i = 0; i < kPlaceVectors; ++i) {
      weights[i] =
          product.strip.weights + smaller(unit + i, end_unit - 1) * product.strip.target_stride;
    }
    in_bands<kPlaceRows>(0, source.rows, [&](auto band, int64_t row) {
      constexpr int rows = decltype(band)::value;
      Floats total[rows][kPlaceVectors] = {};
      const auto add = [&](const float* values, int64_t k,
                           int64_t count) __attribute__((always_inline)) {
        FASTRBM_UNROLL
        for (int i = 0; i < kPlaceVectors; ++i) {
          const Floats run = in_register(read_first(weights[i] + k, count));
          FASTRBM_UNROLL
          for (int r = 0; r < rows; ++r) {
            total[r][i] = fma(read<Floats>(values + r * kTile), run, total[r][i]);
          }
        }
      };
      int64_t k = product.first;
      for (; k + kTile <= product.end; k += kTile) {
        const float* values = value_at(source, row, k);
        for (int i = 0; fetches && row == 0 && i < kPlaceVectors; ++i) {
          for (int line = 0; line < kTile; line += 16) {
            prefetch(weights[i] + k + line, 4 * kPlaceVectors * product.strip.target_stride);
          }
        }
        for (int j = 0; j < kTile; j += kLanes) add(values + j, k + j, kLanes);
      }
      for (; k < product.end; k += kLanes) add(value_at(source, row, k), k, product.end - k);
      const uint64_t column = unit - first_unit;
      const int64_t at = (column / kTile * source.rows + row) * kTile + column % kTile;
      FASTRBM_UNROLL
      for (int r = 0; r < rows; ++r) {
        Four found = sum_each(total[r]);
        if (end_unit - unit < 4) found = Four{0, 1, 2, 3} < float(end_unit - unit) ? found : Four{};
        write(sums + at + r * kTile,
              product.start ? read<Four>(product.start + at + r * kTile) + found : found);
      }
    });
    if (!job.screens) continue;
    good &= are_in_range(weights[0] + product.first, product.strip.target_stride,
                         smaller(kPlaceVectors, end_unit - unit), product.end - product.first);
  }
  return good;
}

bool sum_in_place(const Source& source, const InPlace& job, float* sums) {
  const Strip& strip = job.product.strip;
  const int64_t first = strip.tile * kTile,
                end = smaller(job.end_tile * kTile, strip.target->units);
  const bool by_runs = strip.target_stride == 1;
  // Dot products write each sum once, which leaves only a ragged tile to be filled.
  const int64_t skipped = by_runs ? 0 : (end - first) / kTile, tile_size = source.rows * kTile;
  const int64_t size = (job.end_tile - strip.tile) * tile_size;
  // Runs pass over the sums many times. Beside another thread's sums, each pass would prefetch
  // those, and so take them from its cache.
  alignas(64) float own[kOwnSums];
  const int64_t depth = job.product.end - job.product.first;
  float* const to = by_runs && depth > 4 * kRuns && size <= kOwnSums ? own : sums;
  const float* start = job.product.start;
  for (int64_t at = skipped * tile_size; at < size; at += kLanes)
    write(to + at, start ? read<Floats>(start + at) : Floats{});
  const bool good = (by_runs ? add_runs : add_dots)(source, job, first, end, to);
  for (int64_t at = 0; to == own && at < size; at += kLanes)
    write(sums + at, read<Floats>(own + at));
  return good;
}

void add_sums(const float* from, int64_t rows, float* sums) {
  for (int64_t at = 0; at < rows * kTile; at += kLanes)
    write(sums + at, read<Floats>(sums + at) + read<Floats>(from + at));
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
