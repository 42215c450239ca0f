// The contrast of a tiny Gaussian RBM and all its gradients, which is less work than calling a few
// of torch's ops.
#pragma once

#include "cpu/outer.h"

namespace fastrbm::cpu {

// The results beyond those of a binary RBM, all contiguous.
struct GaussianContrasted : Contrasted {
  float* log_variance;
  float* data;   // the gradient in the first phase's rows
  float* means;  // of the hidden units, in those rows
};

// Whether `contrast_gaussian` takes this job, whose visible bias is the mean.
bool is_tiny(const Contrast& job);

void contrast_gaussian(const Contrast& job, Matrix log_variance, const GaussianContrasted& out);

}  // namespace fastrbm::cpu
