// The units as the kernels see them: the real kinds of common/units.h on floats, and bits.
#pragma once

#include <cmath>
#include <cstring>

#include "common/units.h"
#include "cuda/hardware.h"

namespace fastrbm::cuda {

struct Math {
  using Real = float;
  static FASTRBM_INLINE float fma(float x, float y, float z) { return fmaf(x, y, z); }
  static FASTRBM_INLINE float abs(float x) { return fabsf(x); }
  static FASTRBM_INLINE float sqrt(float x) { return sqrtf(x); }
  static FASTRBM_INLINE float exp(float x) { return expf(x); }
  static FASTRBM_INLINE float log(float x) { return logf(x); }
};

__device__ __forceinline__ float exp_of_minus(float x) { return power_of_two(-1.442695041f * x); }

// log(1 + x) for x in [0, 1], good to 2 ulp: the series of 2 atanh(x / (2 + x)).
__device__ __forceinline__ float log_of_one_plus(float x) {
  const float ratio = __fdividef(x, 2.0f + x), square = ratio * ratio;
  float series = 2.0f / 13;
  FASTRBM_UNROLL
  for (int power = 11; power > 0; power -= 2) series = fmaf(series, square, 2.0f / power);
  return ratio * series;
}

// A bit or a spin, with the members that the kernels ask of a real kind. It also serves for the
// bias of a site's category.
struct Bit {
  static constexpr int kParameters = 1;
  static constexpr uint32_t kPositive = 0;
  static constexpr Noise kNoise = Noise::kBits;

  float bias, gap, scale;

  __device__ __forceinline__ float energy(float x) const {
    return x == 0.0f && bias == -INFINITY ? 0.0f : -bias * x;
  }

  __device__ __forceinline__ float log_partition(float input) const {
    const float field = bias + input, off = gap > 1.0f ? -field : 0.0f;
    return (field < 0.0f ? off : field) + log_of_one_plus(exp_of_minus(gap * fabsf(field)));
  }

  __device__ __forceinline__ float mean(float input) const {
    return gap / (1.0f + expf(-gap * (bias + input))) + (1.0f - gap);
  }

  __device__ __forceinline__ float sample(float input, float bits) const {
    const float logit = gap * (bias + input);
    const FiringTest<float> test = firing_test(bits, exp_of_minus(logit));
    const float x = test.lhs < test.rhs ? 1.0f : 1.0f - gap;
    return logit != logit ? logit : x;
  }

  __device__ __forceinline__ Bit tempered(const float* base, float beta, bool) const {
    return {base[0] + beta * (bias - base[0]), gap, scale};
  }
};

// `noise` is standard normal, or else 24 random bits, of which a uniform number takes 23.
template <class Unit>
__device__ __forceinline__ float draw(const Unit& unit, float input, float noise) {
  if constexpr (Unit::kNoise == Noise::kUniform) noise = uniform_of(floorf(0.5f * noise));
  return unit.sample(input, noise);
}

// Chooses float by float, as a choice between whole units would put both in local memory.
template <class Unit>
__device__ __forceinline__ Unit either(bool first, Unit a, const Unit& b) {
  constexpr int kFloats = sizeof(Unit) / sizeof(float);
  float x[kFloats], y[kFloats];
  memcpy(x, &a, sizeof a);
  memcpy(y, &b, sizeof b);
  FASTRBM_UNROLL
  for (int i = 0; i < kFloats; ++i) x[i] = first ? x[i] : y[i];
  memcpy(&a, x, sizeof a);
  return a;
}

}  // namespace fastrbm::cuda
