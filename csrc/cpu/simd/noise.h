// The random numbers of a tile, in the layout that common/philox.h fixes.
#pragma once

#include "common/philox.h"
#include "cpu/simd/functions.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// Four vectors of counters in flight cover the multiplier's latency and take 16 registers.
// A row's 16 counters are only two vectors of 64 bytes, so there two rows go together.
constexpr int kNoiseRows = kLanes == 16 ? 2 : 1;

struct Multiply {
  FASTRBM_INLINE Longs operator()(Longs a, uint32_t b) const { return multiply_low(a, b); }
};

// The low halves of the lanes of both, by turns.
template <int... I>
FASTRBM_INLINE Words low_halves(Longs even, Longs odd, std::integer_sequence<int, I...>) {
  return Words(shuffle<(I % 2 ? kLanes + I - 1 : I)...>(Floats(even), Floats(odd)));
}

// One random word for each unit of `tile`, in each of `rows`.
FASTRBM_INLINE void random_words(Key key, int64_t tile, const int64_t (&rows)[kNoiseRows],
                                 Words (&words)[kNoiseRows][kVectors]) {
  // A pair of vectors holds the even and the odd ones of kLanes neighbouring counters.
  constexpr int kPairsInRow = 16 / kLanes, kPairs = 2;
  const Longs even = iota<Longs>(std::make_integer_sequence<int, kLanes / 2>()) * 2u;
  for (int first = 0; first < kNoiseRows * kPairsInRow; first += kPairs) {
    Longs counters[2 * kPairs][4];
    FASTRBM_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      const int pair = first + i / 2;
      counters[i][0] = even + uint64_t(16 * tile + pair % kPairsInRow * kLanes + i % 2);
      counters[i][1] = Longs{} + uint64_t(rows[pair / kPairsInRow]);
      counters[i][2] = Longs{} + key.offset;
      counters[i][3] = Longs{} + (key.offset >> 32);
    }
    philox(counters, key.seed, Multiply());
    FASTRBM_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const int pair = first + i;
      FASTRBM_UNROLL
      for (int word = 0; word < 4; ++word) {
        words[pair / kPairsInRow][word * kPairsInRow + pair % kPairsInRow] =
            low_halves(counters[2 * i][word], counters[2 * i + 1][word],
                       std::make_integer_sequence<int, kLanes>());
      }
    }
  }
}

// Box and Muller's transform. Words 0 and 2 of a counter give radii, words 1 and 3 angles.
// It writes at least the first `vectors`.
FASTRBM_INLINE void standard_normals(const Words (&words)[kVectors], Floats (&normals)[kVectors],
                                     int vectors = kVectors) {
  constexpr int kApart = kVectors / 4;
  for (int half = 0; half < vectors; half += 2 * kApart) {
    for (int v = half; v < half + kApart; ++v) {
      const Floats uniform = to_floats(Ints(words[v] >> 1 | 1u)) * 0x1p-31f;
      const Floats radius = sqrt(-2.0f * log(uniform));
      const Direction angle = direction(words[v + kApart] >> 8);
      normals[v] = radius * angle.cos;
      normals[v + kApart] = radius * angle.sin;
    }
  }
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
