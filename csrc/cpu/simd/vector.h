// Vector types, and the few operations that the compilers' vector extensions lack.
// FASTRBM_ISA names the namespace and FASTRBM_VECTOR_BYTES the width. Any width compiles for any
// target: where no intrinsic fits, or FASTRBM_GENERIC is defined, plain C++ stands in.
#pragma once

#include <cstdint>
#include <utility>

#include "cpu/kernels.h"

#if defined(FASTRBM_GENERIC)
#elif FASTRBM_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define FASTRBM_AVX512
#include <immintrin.h>
#elif FASTRBM_VECTOR_BYTES == 32 && defined(__AVX2__)
#define FASTRBM_AVX2
#include <immintrin.h>
#elif FASTRBM_VECTOR_BYTES == 16 && defined(__aarch64__)
#define FASTRBM_NEON
#include <arm_neon.h>
#endif

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

constexpr int kLanes = FASTRBM_VECTOR_BYTES / 4;
constexpr int kVectors = kTile / kLanes;  // to a tile

#if FASTRBM_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(FASTRBM_VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(FASTRBM_VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(FASTRBM_VECTOR_BYTES)));
typedef uint64_t Longs __attribute__((vector_size(FASTRBM_VECTOR_BYTES)));

constexpr float kInfinity = __builtin_inff();

template <class Vector>
FASTRBM_INLINE Vector read(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
FASTRBM_INLINE void write(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Asks for the cache line `bytes` after `from` to be brought into L2. It need not exist.
FASTRBM_INLINE void prefetch(const void* from, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes), 0,
                     2);
}

// Subtracting zero is exact for every x, so it compiles to a bare broadcast; adding is not (-0).
FASTRBM_INLINE Floats splat(float x) { return x - Floats{}; }
FASTRBM_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
FASTRBM_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7FFFFFFFu); }
FASTRBM_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <class Vector, int... I>
FASTRBM_INLINE Vector iota(std::integer_sequence<int, I...>) {
  return Vector{I...};
}

// All ones in the lanes whose bit is set.
FASTRBM_INLINE Ints lanes_of(uint64_t bits) {
  const Words lane_bit = 1u << iota<Words>(std::make_integer_sequence<int, kLanes>());
  return (lane_bit & uint32_t(bits)) != 0u;
}

// `min` and `max` return x if it is NaN. `bits_of` and `bits_below` have a bit for each lane
// where the mask is set, and where a < b.
#if defined(FASTRBM_AVX512)

FASTRBM_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FASTRBM_INLINE Floats min(Floats x, Floats limit) { return _mm512_min_ps(limit, x); }
FASTRBM_INLINE Floats max(Floats x, Floats limit) { return _mm512_max_ps(limit, x); }
FASTRBM_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
FASTRBM_INLINE Ints nearest(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
FASTRBM_INLINE uint64_t bits_of(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }
FASTRBM_INLINE uint64_t bits_below(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
}
FASTRBM_INLINE Longs multiply_low(Longs a, uint32_t b) {
  return Longs(_mm512_mul_epu32(__m512i(a), _mm512_set1_epi64(b)));
}

#elif defined(FASTRBM_AVX2)

FASTRBM_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FASTRBM_INLINE Floats min(Floats x, Floats limit) { return _mm256_min_ps(limit, x); }
FASTRBM_INLINE Floats max(Floats x, Floats limit) { return _mm256_max_ps(limit, x); }
FASTRBM_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
FASTRBM_INLINE Ints nearest(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
FASTRBM_INLINE uint64_t bits_of(Ints mask) { return uint32_t(_mm256_movemask_ps(__m256(mask))); }
FASTRBM_INLINE uint64_t bits_below(Floats a, Floats b) { return bits_of(a < b); }
FASTRBM_INLINE Longs multiply_low(Longs a, uint32_t b) {
  return Longs(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi64x(b)));
}

#elif defined(FASTRBM_NEON)

FASTRBM_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FASTRBM_INLINE Floats min(Floats x, Floats limit) { return vminq_f32(x, limit); }
FASTRBM_INLINE Floats max(Floats x, Floats limit) { return vmaxq_f32(x, limit); }
FASTRBM_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
FASTRBM_INLINE Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }
FASTRBM_INLINE uint64_t bits_of(Ints mask) { return vaddvq_u32(Words(mask) & Words{1, 2, 4, 8}); }
FASTRBM_INLINE uint64_t bits_below(Floats a, Floats b) { return bits_of(a < b); }
FASTRBM_INLINE Longs multiply_low(Longs a, uint32_t b) {
  return Longs(vmull_n_u32(vmovn_u64(uint64x2_t(a)), b));
}

#else

FASTRBM_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
FASTRBM_INLINE Floats min(Floats x, Floats limit) { return limit < x ? limit : x; }
FASTRBM_INLINE Floats max(Floats x, Floats limit) { return limit > x ? limit : x; }
FASTRBM_INLINE Floats sqrt(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}
FASTRBM_INLINE Ints nearest(Floats x) {
  // Adding 2^23 rounds away the fraction; anything that large has none.
  const Floats shift = Floats((Words(x) & 0x80000000u) | Words(splat(0x1p23f)));
  return __builtin_convertvector(abs(x) < 0x1p23f ? (x + shift) - shift : x, Ints);
}
FASTRBM_INLINE uint64_t bits_of(Ints mask) {
  const Words own = Words(mask) & 1u << iota<Words>(std::make_integer_sequence<int, kLanes>());
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= own[i];
  return bits;
}
FASTRBM_INLINE uint64_t bits_below(Floats a, Floats b) { return bits_of(a < b); }
FASTRBM_INLINE Longs multiply_low(Longs a, uint32_t b) {
  for (int i = 0; i < kLanes / 2; ++i) a[i] = uint64_t(uint32_t(a[i])) * b;
  return a;
}

#endif

// The first `count` floats, and then zeros. It reads nothing beyond them. `count` is at least 1.
FASTRBM_INLINE Floats read_first(const float* from, int64_t count) {
  if (count >= kLanes) return read<Floats>(from);
#if defined(FASTRBM_AVX512)
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from);
#elif defined(FASTRBM_AVX2)
  return _mm256_maskload_ps(from, __m256i(lanes_of((1u << count) - 1)));
#else
  Floats x = {};
  for (int i = 0; i < count; ++i) x[i] = from[i];
  return x;
#endif
}

// Keeps a compiler from loading a vector again for each use, which is slow if it is not aligned.
FASTRBM_INLINE Floats in_register(Floats x) {
#if defined(FASTRBM_AVX512) || defined(FASTRBM_AVX2)
  asm("" : "+v"(x));
#endif
  return x;
}

// Writes fewer floats than a vector has.
FASTRBM_INLINE void write_first(float* to, Floats x, int count) {
#if defined(FASTRBM_AVX512)
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), x);
#else
  FASTRBM_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) to[i] = x[i];
  }
#endif
}

// In each lane, the products of the signed low halves and of the high ones, added.
FASTRBM_INLINE Words multiply_halves(Words a, Words b) {
#if defined(FASTRBM_AVX512)
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(FASTRBM_AVX2)
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16)) +
         Words((Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}

// Keeps the compiler from regrouping a running sum of integers, and with it the loads. Zen 2 reads
// a table fastest line by line.
FASTRBM_INLINE Words in_order(Words total) {
#if defined(FASTRBM_AVX2)
  asm("" : "+x"(total));
#elif defined(FASTRBM_AVX512)
  asm("" : "+v"(total));
#endif
  return total;
}

// Lanes I... of the concatenation of a and b.
template <int... I>
FASTRBM_INLINE Floats shuffle(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Ints{I...});
#endif
}

template <int... I>
FASTRBM_INLINE Floats read_alternate(const float* from, std::integer_sequence<int, I...>) {
  const Floats low = read<Floats>(from), high = read<Floats>(from + kLanes - 1);
  return shuffle<(2 * I < kLanes ? 2 * I : 2 * I + 1)...>(low, high);
}

// Every other float. It reads nothing beyond the last of them.
FASTRBM_INLINE Floats read_alternate(const float* from) {
  return read_alternate(from, std::make_integer_sequence<int, kLanes>());
}

template <int Step, int... I>
FASTRBM_INLINE Floats fold_lanes(Floats x, std::integer_sequence<int, I...> lanes) {
  if constexpr (Step == 0) {
    return x;
  } else {
    return fold_lanes<Step / 2>(x + shuffle<(I ^ Step)...>(x, x), lanes);
  }
}

FASTRBM_INLINE float sum_lanes(Floats x) {
  return fold_lanes<kLanes / 2>(x, std::make_integer_sequence<int, kLanes>())[0];
}

// Swaps the off-diagonal quarters of every square of side 2 * Step, then of the smaller squares.
template <int Step, int... I>
FASTRBM_INLINE void swap_quarters(Floats (&rows)[kLanes], std::integer_sequence<int, I...> lanes) {
  FASTRBM_UNROLL
  for (int r = 0; r < kLanes; ++r) {
    if (r & Step) continue;
    const Floats a = rows[r], b = rows[r | Step];
    rows[r] = shuffle<((I & Step) ? kLanes + I - Step : I)...>(a, b);
    rows[r | Step] = shuffle<((I & Step) ? kLanes + I : I + Step)...>(a, b);
  }
  if constexpr (Step > 1) swap_quarters<Step / 2>(rows, lanes);
}

FASTRBM_INLINE void transpose(Floats (&rows)[kLanes]) {
  swap_quarters<kLanes / 2>(rows, std::make_integer_sequence<int, kLanes>());
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
