#include "cpu/swaps.h"

#include <cstring>

namespace fastrbm::cpu {
namespace {

enum Heading : int64_t { kUnmarked = 0, kUp = 1, kDown = 2 };

// Metropolis's rule. A pair's word is that of unit 0 in its lower rung's row.
bool accepts(Key key, int64_t row, double log_ratio) {
  if (log_ratio >= 0) return true;
  uint64_t counter[1][4] = {{0, uint64_t(row), key.offset, key.offset >> 32}};
  philox(counter, key.seed, [](uint64_t a, uint32_t b) { return uint64_t(uint32_t(a)) * b; });
  return __builtin_log((uint32_t(counter[0][0]) + 0.5) * 0x1p-32) < log_ratio;
}

}  // namespace

void check_ladder(const Ladder& ladder) {
  const float* betas = ladder.betas;
  bool good = betas[0] >= 0 && betas[ladder.rungs - 1] == 1;
  for (int64_t rung = 1; rung < ladder.rungs; ++rung) good &= betas[rung] >= betas[rung - 1];
  if (!good) throw BadValue("the betas do not ascend to 1");
}

Seating::Seating(const Ladder& ladder, int64_t all_chains, int64_t capacity)
    : ladder_(&ladder), all_chains_(all_chains), seats_(capacity), swapped_(capacity / 2) {}

void Seating::assign(int64_t first_chain, int64_t chains) {
  const Ladder& ladder = *ladder_;
  chains_ = chains;
  for (int64_t rung = 0, replica = 0; rung < ladder.rungs; ++rung) {
    for (int64_t chain = first_chain; chain < first_chain + chains; ++chain, ++replica) {
      const int64_t row = rung * all_chains_ + chain;
      seats_[replica] = {row, row, replica, ladder.betas[rung], ladder.betas[rung]};
      ladder.final_headings[row] = ladder.headings ? ladder.headings[row] : kUnmarked;
      if (rung + 1 < ladder.rungs) ladder.accepted[row] = 0;
    }
  }
  std::fill_n(ladder.round_trips + first_chain, chains, 0);
}

void Seating::pair(int64_t round) {
  for (int64_t rung = 0; rung < ladder_->rungs; ++rung) {
    const int64_t beside = rung % 2 == first_pair(round) ? rung + 1 : rung - 1;
    const float beta = ladder_->betas[std::clamp<int64_t>(beside, 0, ladder_->rungs - 1)];
    for (int64_t i = rung * chains_; i < (rung + 1) * chains_; ++i) seats_[i].beta_after = beta;
  }
}

const std::vector<int64_t>& Seating::swap(int64_t round, Key key, const double* gains) {
  const Ladder& ladder = *ladder_;
  int64_t* headings = ladder.final_headings;
  swapped_.clear();
  for (int64_t rung = first_pair(round); rung + 1 < ladder.rungs; rung += 2) {
    for (int64_t i = rung * chains_; i < (rung + 1) * chains_; ++i) {
      Seat &lower = seats_[i], &upper = seats_[i + chains_];
      if (!accepts(key, lower.row, gains[lower.replica] + gains[upper.replica])) continue;
      std::swap(lower.origin, upper.origin);
      std::swap(lower.replica, upper.replica);
      std::swap(headings[lower.row], headings[upper.row]);
      ++ladder.accepted[lower.row];
      swapped_.push_back(lower.row);
    }
  }
  for (int64_t i = 0; i < chains_; ++i) {
    const int64_t first = seats_[i].row, last = first + (ladder.rungs - 1) * all_chains_;
    ladder.round_trips[first] += headings[first] == kDown;
    headings[first] = kUp;
    if (headings[last] == kUp) headings[last] = kDown;
  }
  return swapped_;
}

void replica_exchange(const Exchange& exchange, const std::vector<Cargo>& tensors, Key key,
                      const Runtime& runtime) {
  const int64_t chains = exchange.chains, pairs = (exchange.rungs - 1) * chains;
  uint8_t* swapped = exchange.swapped;
  std::fill_n(swapped, pairs, 0);
  for (int64_t first = exchange.parity * chains; first < pairs; first += 2 * chains) {
    for (int64_t row = first; row < first + chains; ++row) {
      if (__builtin_isnan(exchange.log_ratio[row])) throw BadValue("a log-ratio is NaN");
      swapped[row] = accepts(key, row, exchange.log_ratio[row]);
    }
  }
  for (const Cargo& cargo : tensors) {
    const int64_t rows = pairs + chains, bytes = cargo.row_bytes;
    if (bytes == 0) continue;
    runtime.each(rows, kReadCost * rows * bytes / sizeof(float), [&](int64_t row) {
      const int up = row < pairs && swapped[row], down = row >= chains && swapped[row - chains];
      std::memcpy(cargo.to + row * bytes, cargo.from + (row + (up - down) * chains) * bytes, bytes);
    });
    runtime.poll();
  }
}

}  // namespace fastrbm::cpu
