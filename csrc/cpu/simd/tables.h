// Sums over a dense binary layer by the method of the Four Russians: tabulate the sums of all
// subsets of a few panel rows, and a chain then costs one addition for each such group.
#pragma once

#include "cpu/simd/vector.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Eight tables of 16 rows x 4 vectors take at most 32 KiB, and so stay in L1. Larger groups save
// additions, but fewer of their tables fit, so the running sums are loaded and stored more often.
constexpr int kGroupBits = 4, kGroups = 8, kTableVectors = 4;

using Table = Words[1 << kGroupBits][kTableVectors];
constexpr uint64_t kEntryBytes = kTableVectors * sizeof(Words);

// `count` panel rows exist from `weights` on; no bit selects the others.
FASTRBM_INLINE void tabulate(const uint32_t* weights, int64_t count, Table& table) {
  FASTRBM_UNROLL
  for (int v = 0; v < kTableVectors; ++v) {
    Words sums[1 << kGroupBits];
    sums[0] = Words{};
    FASTRBM_UNROLL
    for (int bit = 0; bit < kGroupBits; ++bit) {
      const Words row = bit < count ? read<Words>(weights + bit * kTile + v * kLanes) : Words{};
      FASTRBM_UNROLL
      for (int i = 0; i < 1 << bit; ++i) sums[(1 << bit) + i] = sums[i] + row;
    }
    FASTRBM_UNROLL
    for (int i = 0; i < 1 << kGroupBits; ++i) table[i][v] = sums[i];
  }
}

template <bool FromZero>
FASTRBM_INLINE void look_up(const Table (&tables)[kGroups], const uint64_t* bits, int shift,
                            Rows rows, const uint32_t* weights, uint32_t* all_sums) {
  // Each row's bits are read a turn ahead, as all of its look-ups wait for them.
  int64_t row = rows.index[0];
  uint64_t next = uint32_t(bits[row] >> shift);
  for (int64_t i = 0; i < rows.count; ++i) {
    uint32_t* sums = all_sums + row * kTile;
    // Meanwhile, fetch the panel rows for the next tables.
    constexpr int64_t kBytes = kGroups * kGroupBits * kTile * 4;
    prefetch(weights, kBytes + 64 * uint64_t(i) % kBytes);
    const uint64_t word = next;
    row = rows.index[smaller(i + 1, rows.count - 1)];
    next = uint32_t(bits[row] >> shift);
    Words total[kTableVectors];
    FASTRBM_UNROLL
    for (int v = 0; v < kTableVectors; ++v) {
      total[v] = FromZero ? Words{} : read<Words>(sums + v * kLanes);
    }
    FASTRBM_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      // One shift and one mask, where an index would take twice as many operations.
      const uint64_t offset =
          word * kEntryBytes >> (group * kGroupBits) & ((1 << kGroupBits) - 1) * kEntryBytes;
      const char* entry = reinterpret_cast<const char*>(tables[group]) + offset;
      FASTRBM_UNROLL
      for (int v = 0; v < kTableVectors; ++v) {
        total[v] = in_order(total[v] + read<Words>(entry + v * sizeof(Words)));
      }
    }
    FASTRBM_UNROLL
    for (int v = 0; v < kTableVectors; ++v) write(sums + v * kLanes, total[v]);
  }
}

void sum_by_tables(const Source& source, Rows rows, const uint32_t* panel, uint32_t* sums) {
  alignas(64) Table tables[kGroups];
  for (int column = 0; column < kTile; column += kTableVectors * kLanes) {
    for (int64_t first = 0; first < source.units; first += kGroups * kGroupBits) {
      for (int group = 0; group < kGroups; ++group) {
        const int64_t unit = smaller(first + group * kGroupBits, source.units - 1);
        tabulate(panel + unit * kTile + column, source.units - unit, tables[group]);
      }
      const uint64_t* bits = source.bits + first / kTile * source.rows;
      const uint32_t* weights = panel + first * kTile;
      if (first == 0) {
        look_up<true>(tables, bits, 0, rows, weights, sums + column);
      } else {
        look_up<false>(tables, bits, int(first % kTile), rows, weights, sums + column);
      }
    }
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
