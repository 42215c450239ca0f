// Energies of few rows, or of models in which every weight matrix has a short side. Their products
// are so cheap that checking and packing the state, a tile at a time, would take longer.
#pragma once

#include "cpu/runtime.h"

namespace fastrbm::cpu {

// Reads each row once, from end to end, and writes what `energy` does. With `summed_out` it writes
// what `free_energy` does. Returns false, having written nothing, for a problem that it does not
// suit or that has a bad value.
bool score_narrow(const Problem& problem, bool summed_out, float* energies, const Runtime& runtime);

}  // namespace fastrbm::cpu
