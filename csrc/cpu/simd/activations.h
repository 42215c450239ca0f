// The activations of a masked layer, and their slopes.
#pragma once

#include "cpu/flow_jobs.h"
#include "cpu/simd/functions.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// In place. NaN stays NaN.
void activate(Activation activation, Floats* x, int64_t count) {
  if (activation == Activation::kRelu) {
    for (int64_t i = 0; i < count; ++i) x[i] = max(x[i], Floats{});
  } else if (activation == Activation::kTanh) {
    for (int64_t i = 0; i < count; ++i) x[i] = tanh(x[i]);
  } else if (activation == Activation::kSigmoid) {
    for (int64_t i = 0; i < count; ++i) x[i] = gate_of(x[i]).open;
  } else if (activation == Activation::kElu) {
    for (int64_t i = 0; i < count; ++i) x[i] = x[i] > 0.0f ? x[i] : expm1(x[i]);
  }
}

// The slope of an activation other than kNone, where its result is y.
FASTRBM_INLINE Floats slope_at(Activation activation, Floats y) {
  if (activation == Activation::kRelu) return y > 0.0f ? splat(1.0f) : Floats{};
  if (activation == Activation::kTanh) return fma(-y, y, splat(1.0f));
  if (activation == Activation::kSigmoid) return y * (1.0f - y);
  return min(y, Floats{}) + 1.0f;
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
