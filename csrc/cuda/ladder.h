// A replica's way along its ladder. It stays in its row, and only its slot moves: the row of the
// rung that it stands on, which gives its inverse temperature, its random numbers and its output.
#pragma once

#include "cuda/step.h"
#include "cuda/swaps.h"

namespace fastrbm::cuda {

// The slot that `slot` is paired with in a round of this parity, or itself if it sits out.
__device__ __forceinline__ uint32_t partner_of(uint32_t slot, uint64_t parity,
                                               const Problem& problem) {
  const uint32_t chains = problem.chains;
  if (!is_tried(slot / chains, parity)) {
    return slot < chains ? slot : slot - chains;
  }
  return slot < problem.rows - chains ? slot + chains : slot;
}

__device__ __forceinline__ float beta_of(uint32_t slot, const Problem& problem,
                                         const Ladder& ladder) {
  const int rung = slot / problem.chains;
  const float beta = read_beta(problem, ladder.betas + rung);
  const bool sorted = rung + 1 < problem.rungs ? beta <= __ldg(ladder.betas + rung + 1) : beta == 1;
  return require(sorted, beta, problem, Fault::kLadder, 0);
}

__device__ __forceinline__ void start_records(const Problem& problem, const Ladder& ladder,
                                              uint32_t row) {
  const uint32_t chains = problem.chains;
  ladder.carried[row] = ladder.headings[row];
  if (row < problem.rows - chains) ladder.accepted[row] = 0;
  if (row < chains) ladder.round_trips[row] = 0;
}

// Notes that the replica which started in `row` has gone from one slot to another, or stayed.
__device__ __forceinline__ void record(const Problem& problem, const Ladder& ladder, uint32_t row,
                                       uint32_t from, uint32_t to, bool last) {
  const uint32_t chains = problem.chains;
  int64_t& heading = ladder.carried[row];
  if (to > from) ++ladder.accepted[from];
  if (to < chains) {
    if (heading == kDown) ++ladder.round_trips[to];
    heading = kUp;
  } else if (to >= problem.rows - chains && heading == kUp) {
    heading = kDown;
  }
  if (last) ladder.new_headings[to] = heading;
}

}  // namespace fastrbm::cuda
