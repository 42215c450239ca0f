// Swaps alone, for any model: one launch decides them, and one for each tensor copies its rows.
#include "cuda/flat.h"
#include "cuda/swaps.h"

namespace fastrbm::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) decide_swaps(const __grid_constant__ Swaps swaps) {
  const Key key = read_key(swaps.key);
  for_each_index(swaps.pairs, [&](int64_t pair) {
    const bool tried = is_tried(uint32_t(pair) / swaps.chains, *swaps.parity);
    const double log_ratio = swaps.log_ratio[pair];
    if (tried && log_ratio != log_ratio) report(swaps.faults + int(Fault::kLogRatio), 1);
    swaps.swapped[pair] = tried && accepts(log_ratio, key, uint32_t(pair));
  });
}

template <class Word>
__device__ __forceinline__ void move_words(const Swaps& swaps, const Rows& rows) {
  const int64_t rung = swaps.chains * rows.words;
  for_each_index((int64_t(swaps.pairs) + swaps.chains) * rows.words, [&](int64_t i) {
    const int64_t row = i / rows.words;
    const bool up = row < swaps.pairs && swaps.swapped[row];
    const bool down = row >= swaps.chains && swaps.swapped[row - swaps.chains];
    static_cast<Word*>(rows.to)[i] = static_cast<const Word*>(rows.from)[i + (up - down) * rung];
  });
}

__global__ void __launch_bounds__(kThreads)
    move_rows(const __grid_constant__ Swaps swaps, const __grid_constant__ Rows rows) {
  if (rows.word_bytes == 4) {
    move_words<uint32_t>(swaps, rows);
  } else {
    move_words<uint8_t>(swaps, rows);
  }
}

}  // namespace

void exchange(int device, const Swaps& swaps, const std::vector<Rows>& tensors, void* stream) {
  launch(decide_swaps, device, shape_for(swaps.pairs), stream, swaps);
  for (const Rows& rows : tensors) {
    const int64_t words = (int64_t(swaps.pairs) + swaps.chains) * rows.words;
    launch(move_rows, device, shape_for(words), stream, swaps, rows);
  }
}

}  // namespace fastrbm::cuda
