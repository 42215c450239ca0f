// Splitting a panel of integers into coarse weights and residuals, of 16 bits each.
//
// Sums of the coarse weights take half the loads. They settle every draw whose random number lies
// clear of its probability. The few others add their residuals, which gives the exact sum, so no
// bit of a result changes.
//
// Two coarse weights share a word as low + 65536 * high, so additions of words serve both while
// neither sum leaves 16 bits. A vector of such words stands for two vectors of columns.
#pragma once

#include "cpu/simd/panels.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Any subset of an aligned run of this many coarse weights sums within 16 bits, and so do any
// kLooseTerms of them, whatever their signs.
constexpr int kAlignedTerms = 64, kLooseTerms = 4;

// The words of a source unit in a panel.
template <bool IsCoarse>
constexpr int kPitch = IsCoarse ? kTile / 2 : kTile;

// With this added, a low half is not negative, and so borrows nothing from the high one.
constexpr uint32_t kLowOffset = 0x8000;

FASTRBM_INLINE Words high_of(Words pair) { return Words(Ints(pair + kLowOffset) >> 16); }

// The residuals follow the coarse weights, as [column][32 source units][16]. Each word holds those
// of two units that lie 16 apart.
FASTRBM_INLINE int64_t half_of(int64_t units) { return (units + kTile - 1) / kTile * kTile / 2; }

// Sets the finest steps on which the sums above fit, with room for rounding.
void find_steps(const uint32_t* panel, int64_t units, Row& steps) {
  for (int v = 0; v < kVectors; ++v) steps[v] = Floats{};
  for (int64_t first = 0; first < units; first += kAlignedTerms) {
    for (int v = 0; v < kVectors; ++v) {
      Floats sizes = {}, total = {}, largest = {};
      for (int64_t k = first; k < smaller(first + kAlignedTerms, units); ++k) {
        const Floats weight = to_floats(read<Ints>(panel + k * kTile + v * kLanes));
        sizes += abs(weight), total += weight, largest = max(largest, abs(weight));
      }
      const Floats bound = max((sizes + abs(total)) * 0.5f, largest * float(kLooseTerms));
      steps[v] = max(steps[v], bound * (1.0f / 32700));
    }
  }
  for (int v = 0; v < kVectors; ++v) steps[v] = to_floats(nearest(steps[v]) + 1);
}

// Whether the steps leave residuals of 16 bits, and unless `always`, whether the draws that stay in
// doubt cost less than half of what the coarse sums save. They save nothing in a narrow tile.
bool steps_serve(const Strip& strip, const Row& steps, const float* quantum, bool always) {
  Row gains;
  largest_gains(strip, 1, gains);
  Floats per_unit = {};
  for (int v = 0; v < kVectors; ++v) {
    if (bits_of(steps[v] > 60000.0f)) return false;
    per_unit += steps[v] * Span{quantum}[v] * gains[v];
  }
  // A residual is a quarter of a step on average, and the sum of a subset is within half of their
  // total from its centre. The doubtful share of a column's draws is that radius times the share
  // that flips. In cycles, a doubt costs 80 and an eighth for each unit; a flip saves 4.
  const float units = strip.source->units, radii = sum_lanes(per_unit) * units / 8;
  const bool wide = width_of(*strip.target, strip.tile) > kTile / 2;
  return always || (wide && radii * (80 + units / 8) < 2 * units);
}

// Splits 32 source units, of which `count` exist.
FASTRBM_INLINE void split_run(const uint32_t* fine, int64_t count, const Row& steps, Words* coarse,
                              uint32_t* residuals, int64_t pitch, Row& sizes, Row& totals) {
  for (int v = 0; v < kVectors; ++v) {
    const Floats per_step = 1.0f / steps[v];
    const Words step = Words(nearest(steps[v]));
    Ints size = {}, total = {};
    const auto residual = [&](int k) __attribute__((always_inline)) {
      const Words weight = k < count ? read<Words>(fine + k * kTile + v * kLanes) : Words{};
      const Words rounded = Words(nearest(to_floats(Ints(weight)) * per_step));
      Words& pair = coarse[k * (kVectors / 2) + v / 2];
      pair = v % 2 ? pair + (rounded << 16) : rounded;
      const Ints rest = Ints(weight - rounded * step);
      size += rest < 0 ? -rest : rest, total += rest;
      return Words(rest);
    };
    for (int first = 0; first < 16; first += kLanes) {
      Floats square[kLanes];
      FASTRBM_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] = Floats((residual(first + i) & 0xFFFFu) | residual(first + i + 16) << 16);
      transpose(square);
      FASTRBM_UNROLL
      for (int j = 0; j < kLanes; ++j)
        write(residuals + (v * kLanes + j) * pitch + first, square[j]);
    }
    sizes[v] += to_floats(size), totals[v] += to_floats(total);
  }
}

void coarsen(const Strip& strip, const float* quantum, bool always, uint32_t* panel,
             uint32_t* scratch, CoarseGrid& grid) {
  const int64_t units = strip.source->units, half = half_of(units);
  Row steps, sizes = {}, totals = {};
  find_steps(panel, units, steps);
  if (!(grid.in_use = steps_serve(strip, steps, quantum, always))) return;
  for (int64_t first = 0; first < 2 * half; first += 32) {
    Words coarse[32 * kVectors / 2];
    split_run(panel + first * kTile, units - first, steps, coarse, scratch + first / 2, half, sizes,
              totals);
    __builtin_memcpy(panel + first * kPitch<true>, coarse, sizeof coarse);
  }
  __builtin_memcpy(panel + half * kTile, scratch, sizeof(uint32_t) * half * kTile);
  const float slack = 1.001f + float(units) * 0x1p-22f;
  for (int v = 0; v < kVectors; ++v) {
    write(grid.step + v * kLanes, steps[v]);
    write(grid.centre + v * kLanes, totals[v] * 0.5f);
    write(grid.radius + v * kLanes, sizes[v] * (0.5f * slack));
  }
}

// Returns the sum on the fine grid, for one row and column, from the coarse one.
FASTRBM_INLINE int32_t exact_sum(const Coarse& coarse, int64_t row, int column, uint32_t sum) {
  const int64_t half = half_of(coarse.units);
  const uint32_t* residuals = coarse.panel + half * kTile + column * half;
  const Words lanes = iota<Words>(std::make_integer_sequence<int, kLanes>());
  const uint64_t* bits = coarse.bits + row;
  Words total = {};
  for (int64_t at = 0; at < half; at += kTile / 2, bits += coarse.rows) {
    FASTRBM_UNROLL
    for (uint32_t i = 0; i < kTile / 2; i += kLanes) {
      const Words run = Words{} + uint32_t(*bits >> i / 16 * 32);
      total += multiply_halves(read<Words>(residuals + at + i), run >> (lanes + i % 16) & 0x10001u);
    }
  }
  sum *= uint32_t(coarse.grid->step[column]);
  for (int i = 0; i < kLanes; ++i) sum += total[i];
  return int32_t(sum);
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
