// Swaps between neighbouring rungs. Row `rung * chains + chain` is a chain's place on a rung.
#pragma once

#include <vector>

#include "cpu/runtime.h"

namespace fastrbm::cpu {

// The rungs of parallel tempering, and contiguous tallies with a column for each chain.
struct Ladder {
  int64_t rungs;
  const float* betas;
  int parity;               // the first round tries the pairs (j, j + 1) with j + parity even
  const int64_t* headings;  // [rung][chain], as swaps.py defines them; null: all unmarked
  int64_t* accepted;        // out: [rung - 1][chain]
  int64_t* final_headings;  // out: [rung][chain]
  int64_t* round_trips;     // out: [chain]
};

// Throws BadValue unless the betas ascend within [0, 1] to 1.
void check_ladder(const Ladder& ladder);

// Which replica is on which rung, for some neighbouring chains. A swap exchanges two labels and
// moves no state, so each replica keeps its sums and can go on updating them by what flipped.
class Seating {
 public:
  Seating() = default;
  Seating(const Ladder& ladder, int64_t all_chains, int64_t capacity);

  // Seats the replicas of `chains` chains in order, and starts their tallies.
  void assign(int64_t first_chain, int64_t chains);

  // Gives each seat its partner's beta in this round, as Seat::beta_after.
  void pair(int64_t round);

  // Tries this round's pairs. gains[replica] is its change of log-mass at its partner's beta.
  // Returns the lower row of each pair that swapped.
  const std::vector<int64_t>& swap(int64_t round, Key key, const double* gains);

  // [rung][chain]; null without a ladder.
  const Seat* seats() const { return ladder_ ? seats_.data() : nullptr; }

 private:
  int64_t first_pair(int64_t round) const { return (round % 2 + ladder_->parity) % 2; }

  const Ladder* ladder_ = nullptr;
  int64_t all_chains_ = 0, chains_ = 0;
  std::vector<Seat> seats_;
  std::vector<int64_t> swapped_;
};

// A contiguous tensor with `row_bytes` for each rung of each chain, and room for its copy.
struct Cargo {
  const char* from;
  char* to;
  int64_t row_bytes;
};

struct Exchange {
  int64_t rungs, chains;
  int parity;
  const double* log_ratio;  // [rung - 1][chain]
  uint8_t* swapped;         // out: the same
};

// Copies the tensors with the accepted pairs swapped. Throws BadValue if a pair that is tried has
// a ratio of NaN.
void replica_exchange(const Exchange& exchange, const std::vector<Cargo>& tensors, Key key,
                      const Runtime& runtime);

}  // namespace fastrbm::cpu
