// A step of gradient descent on the contrast of a Gaussian RBM.
#pragma once

#include "cpu/outer.h"

namespace fastrbm::cpu {

// As `descend`, for a job with a precision, whose visible bias is the mean. `log_variance` is
// contiguous, or null if it stays. It declines a large job, and one with an energy that is not
// finite.
bool descend_gaussian(Contrast job, float* log_variance, float rate, const Runtime& runtime);

}  // namespace fastrbm::cpu
