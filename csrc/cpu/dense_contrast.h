// A contrast by dense products, whose rows may hold probabilities. The products read the weights
// where those lie, and write whole rows of the result in order.
#pragma once

#include "cpu/outer.h"

namespace fastrbm::cpu {

constexpr int64_t kFewRows = 128;

// Up to this many weights, each thread can keep them and a gradient of its own in its cache.
constexpr int64_t kCachedWeights = 1 << 15;

// The functions below need this of the weights. Without a precision, each is false if a value lies
// outside [0, 1].
inline bool is_read_in_place(Matrix weight) { return weight.across == 1 || weight.down == 1; }

// Threads share the weights of up to kFewRows rows. More rows go in parts, with a copy of the
// gradients for every few of them, which suits only a small model. It is also false if an energy is
// not finite.
bool contrast_densely(const Contrast& job, const Contrasted& out, const Runtime& runtime);

// Subtracts the gradients of up to kFewRows rows from the parameters, which must be contiguous.
bool descend_densely(const Contrast& job, const Runtime& runtime);

}  // namespace fastrbm::cpu
