// A contrast of a few rows, which may hold probabilities, by dense products. They read the weights
// where those lie, and write whole rows of the result in order.
#pragma once

#include "cpu/outer.h"

namespace fastrbm::cpu {

constexpr int64_t kFewRows = 128;  // at most, in both phases together

// Each is false if a value lies outside [0, 1], or the weights are consecutive along neither axis.
// This one also if an energy is not finite.
bool contrast_of_few(const Contrast& job, const Contrasted& out, const Runtime& runtime);

// Subtracts the gradients from the parameters, which must be contiguous.
bool descend_by_few(const Contrast& job, const Runtime& runtime);

}  // namespace fastrbm::cpu
