// Elementary functions on vectors, each good to about two units in the last place of a float.
#pragma once

#include "cpu/simd/vector.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// log 2 in two parts. The first has nine significant bits, so its small multiples are exact.
constexpr float kLogTwoHigh = 0.693359375f, kLogTwoLow = -2.12194440e-4f;

// Beyond 40, a logit is certain to 24 bits with room to spare; stopping there avoids denormals.
constexpr float kLogitLimit = 40.0f;

template <class... Rest>
FASTRBM_INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, rest...), x, splat(constant));
  }
}

FASTRBM_INLINE Floats limited(Floats logit) {
  return min(max(logit, splat(-kLogitLimit)), splat(kLogitLimit));
}

// An exponential is one long chain of dependent operations, of which a processor's window holds
// only one or two. Taking this many in step keeps its multipliers busy.
constexpr int kInStep = 4;

// In place, for |x| <= kLogitLimit.
template <int N>
FASTRBM_INLINE void exp_each(Floats (&x)[N]) {
  // The sum keeps round(x / log 2) + 127 in its low bits: the exponent field of that power of two.
  const Floats shift = splat(0x1.8p23f + 127.0f);
  // A minimax fit on |r| <= log(2) / 2, with relative error 9.2e-8.
  constexpr float kTerms[] = {0.00829027213f, 0.0418980922f, 0.166676377f,
                              0.499991483f,   0.999999707f,  1.0f};
  Floats shifted[N], r[N], sum[N];
  FASTRBM_UNROLL
  for (int i = 0; i < N; ++i) shifted[i] = fma(x[i], splat(1.44269504f), shift);
  FASTRBM_UNROLL
  for (int i = 0; i < N; ++i) {
    const Floats n = shifted[i] - shift;
    r[i] = fma(n, splat(-kLogTwoLow), fma(n, splat(-kLogTwoHigh), x[i]));
    sum[i] = splat(kTerms[0]);
  }
  FASTRBM_UNROLL
  for (int term = 1; term < 6; ++term) {
    FASTRBM_UNROLL
    for (int i = 0; i < N; ++i) sum[i] = fma(sum[i], r[i], splat(kTerms[term]));
  }
  FASTRBM_UNROLL
  for (int i = 0; i < N; ++i) x[i] = Floats(Words(shifted[i]) << 23) * sum[i];
}

FASTRBM_INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  exp_each(one);
  return one[0];
}

// exp(x) = 2^power (1 + excess).
struct Exponential {
  Ints power;
  Floats excess;
};

// For |x| < 350. Slower than `exp`, but the excess keeps its relative accuracy near zero.
FASTRBM_INLINE Exponential exponential(Floats x) {
  const Floats shift = splat(0x1.8p23f), shifted = fma(x, splat(1.44269504f), shift);
  const Floats n = shifted - shift;
  const Floats r = fma(n, splat(-kLogTwoLow), fma(n, splat(-kLogTwoHigh), x));
  const Floats rest =
      polynomial(r, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040);
  return {Ints(Words(shifted) - Words(shift)), fma(r * r, rest, r)};
}

FASTRBM_INLINE Floats two_to(Ints power) { return Floats((Words(power) + 127u) << 23); }

// For any x: it overflows to infinity, and underflows gradually.
FASTRBM_INLINE Floats exp_unlimited(Floats x) {
  const Exponential e = exponential(min(max(x, splat(-105.0f)), splat(89.0f)));
  return (1.0f + e.excess) * two_to(e.power >> 1) * two_to(e.power - (e.power >> 1));
}

// exp(x) - 1, for x <= 0.
FASTRBM_INLINE Floats expm1(Floats x) {
  const Exponential e = exponential(max(x, splat(-kLogitLimit)));
  return fma(two_to(e.power), e.excess, two_to(e.power) - 1.0f);
}

FASTRBM_INLINE Floats tanh(Floats x) {
  const Floats less_one = expm1(-2.0f * abs(x));
  return Floats(Words(abs(less_one / (2.0f + less_one))) | (Words(x) & 0x80000000u));
}

// log(1 + x) = 2 atanh(x / (2 + x)), for x in [0, 1].
FASTRBM_INLINE Floats log1p(Floats x) {
  const Floats twice = x / fma(x, splat(0.5f), splat(1.0f)), square = 0.25f * twice * twice;
  const Floats rest =
      polynomial(square, 1.0f / 3, 1.0f / 5, 1.0f / 7, 1.0f / 9, 1.0f / 11, 1.0f / 13, 1.0f / 15);
  return fma(twice * square, rest, twice);
}

// sigmoid(logit) and sigmoid(-logit), each to its own relative accuracy.
struct Gate {
  Floats open, shut;
};

// `odds` is exp(-|logit|).
FASTRBM_INLINE Gate gate_of(Floats logit, Floats odds) {
  const Floats larger = 1.0f / (1.0f + odds), lesser = odds * larger;
  return {logit < 0.0f ? lesser : larger, logit < 0.0f ? larger : lesser};
}

FASTRBM_INLINE Gate gate_of(Floats logit) { return gate_of(logit, exp_unlimited(-abs(logit))); }

// For positive, normal x.
FASTRBM_INLINE Floats log(Floats x) {
  // x = m 2^e with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
  const Ints exponent = Ints(Words(x) - 0x3F3504F3u) >> 23;
  const Floats m = Floats(Words(x) - (Words(exponent) << 23)), e = to_floats(exponent);
  const Floats s = (m - 1.0f) / (m + 1.0f);
  const Floats log_m = s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  return fma(e, splat(kLogTwoHigh), fma(e, splat(kLogTwoLow), log_m));
}

FASTRBM_INLINE Floats minus_abs(Floats logit) {
  return max(Floats(Words(logit) | 0x80000000u), splat(-kLogitLimit));
}

struct Direction {
  Floats cos, sin;
};

// The direction at `turn` / 2^24 of a full circle.
FASTRBM_INLINE Direction direction(Words turn) {
  const Words quarter = (turn + (1u << 21)) >> 22;
  const Floats x = to_floats(Ints(turn - (quarter << 22))) * (6.283185307f * 0x1p-24f);
  const Floats xx = x * x;
  const Floats cos = polynomial(xx, 1.0f, -1.0f / 2, 1.0f / 24, -1.0f / 720, 1.0f / 40320);
  const Floats sin = x * polynomial(xx, 1.0f, -1.0f / 6, 1.0f / 120, -1.0f / 5040, 1.0f / 362880);
  const Ints swapped = (quarter & 1u) != 0u;
  return {Floats(Words(swapped ? sin : cos) ^ ((quarter + 1u) >> 1 << 31)),
          Floats(Words(swapped ? cos : sin) ^ (quarter >> 1 << 31))};
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
