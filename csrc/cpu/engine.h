// The CPU engine's entry points. Each throws BadValue for input that the model is not defined for,
// and passes on whatever Runtime::poll throws.
#pragma once

#include "cpu/network.h"

namespace fastrbm::cpu {

// Writes every Layer::out. `steps` is at least 1.
void gibbs(const Problem& problem, Key key, int64_t steps, const Runtime& runtime);

// As gibbs, along `steps` + 1 betas, and writes each row's change in log-weight.
void anneal(const Problem& problem, Key key, int64_t steps, const float* betas, double* log_weights,
            const Runtime& runtime);

// As gibbs, with the rows on the rungs of `ladder` and a swap in the middle of each sweep. Only the
// state may vary from rung to rung. Writes the ladder's tallies.
void tempered_gibbs(const Problem& problem, Key key, int64_t steps, const Ladder& ladder,
                    const Runtime& runtime);

// As gibbs, but sets each free unit to its mean. The leading tiles of a layer that every row
// clamps cost one product in all, so the caller gains by putting the clamped units first.
void mean_field(const Problem& problem, int64_t steps, const Runtime& runtime);

void energy(const Problem& problem, float* energies, const Runtime& runtime);

// For two layers. Writes the second layer's means to its Layer::out, if that is not null.
void free_energy(const Problem& problem, float* energies, const Runtime& runtime);

}  // namespace fastrbm::cpu
