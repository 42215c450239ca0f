// The spike-and-slab RBM's entry point.
#pragma once

#include "cpu/runtime.h"
#include "cpu/slab_jobs.h"

namespace fastrbm::cpu {

// Runs `steps` sweeps, at least one, and writes every Layer::out. With `steps` + 1 `betas` it
// anneals, and writes each row's change in log-weight too. Throws BadValue for input that the model
// is not defined for, and passes on whatever Runtime::poll throws.
void spike_slab_sweeps(const SlabModel& model, Key key, int64_t steps, const float* betas,
                       double* log_weights, const Runtime& runtime);

}  // namespace fastrbm::cpu
