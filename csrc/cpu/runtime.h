// How a call runs: its kernels, its threads, and how it is stopped. None of this changes a result,
// except that instruction sets round differently.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <stdexcept>

#include "cpu/kernels.h"

namespace fastrbm::cpu {

// The input holds a value that the model is not defined for.
struct BadValue : std::domain_error {
  using std::domain_error::domain_error;
};

// The signature of libtorch's torch_parallel_for.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context),
                                void* context);

// How sums over binary layers are formed, on which grid, and what threads divide. Tests force each
// choice.
enum class Method { kAutomatic, kLists, kTables };
enum class Grid { kAutomatic, kFine, kCoarse };
enum class Split { kAutomatic, kRows, kTiles };

// Multiply-adds on one thread between two polls.
constexpr double kPollInterval = 1LL << 31;

struct Runtime {
  const Kernels* kernels = nullptr;
  ParallelFor parallel_for = nullptr;  // null: run serially
  int threads = 1;
  Method method = Method::kAutomatic;
  Split split = Split::kAutomatic;
  Grid grid = Grid::kAutomatic;
  // Called on the caller's thread between short stretches of work. It throws to stop the call.
  std::function<void()> poll = [] {};

  // Runs task(i), which must not throw, for i in [0, count). `cost` is the work in all of them, in
  // multiply-adds; too little is not worth waking the threads for.
  template <class Task>
  void each(int64_t count, double cost, const Task& task) const {
    if (!parallel_for || threads == 1 || count <= 1 || cost < kLeastParallelCost) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    // Each thread starts on a range of its own, whose data it is likely to have in its cache from
    // the last time. It then helps with the others', as cores that are shared run unevenly.
    const int64_t ranges = std::min<int64_t>({count, threads, kMostThreads});
    struct alignas(64) {
      std::atomic<int64_t> next;
    } cursors[kMostThreads];
    for (int64_t r = 0; r < ranges; ++r)
      cursors[r].next.store(count * r / ranges, std::memory_order_relaxed);
    auto work = [&](int64_t own) {
      for (int64_t turn = 0; turn < ranges; ++turn) {
        const int64_t r = (own + turn) % ranges, end = count * (r + 1) / ranges;
        std::atomic<int64_t>& next = cursors[r].next;
        for (int64_t i; next.load(std::memory_order_relaxed) < end && (i = next++) < end;) task(i);
        if (count == ranges) break;
      }
    };
    auto body = [](int64_t begin, int64_t end, void* context) {
      for (int64_t own = begin; own < end; ++own) (*static_cast<decltype(work)*>(context))(own);
    };
    if (parallel_for(0, ranges, 1, body, &work) != 0)
      throw std::runtime_error("torch_parallel_for failed");
  }

  int64_t workers() const { return parallel_for ? threads : 1; }

  // As `each`, for tasks of unequal cost: task(i, worker) goes in order to whichever worker is
  // free. It polls on the way, so only the caller's thread may use it.
  template <class Task>
  void share(int64_t count, double cost, const Task& task) const {
    in_stretches(count, cost, [&](int64_t first, int64_t end) {
      std::atomic<int64_t> next{first};
      each(std::min(end - first, workers()), cost, [&](int64_t worker) {
        for (int64_t i; (i = next++) < end;) task(i, worker);
      });
    });
  }

  // As `each`, but it polls too. Tasks that write side by side stay on one thread, as in `share`
  // they would not.
  template <class Task>
  void each_polled(int64_t count, double cost, const Task& task) const {
    in_stretches(count, cost, [&](int64_t first, int64_t end) {
      each(end - first, cost, [&](int64_t i) { task(first + i); });
    });
  }

  // Calls work(first, end) for as many tasks at a time as fit between two polls.
  template <class Work>
  void in_stretches(int64_t count, double cost, const Work& work) const {
    const double each_worker = count * kPollInterval / std::max(cost, kPollInterval);
    const int64_t stretch = workers() * (1 + int64_t(each_worker));
    for (int64_t first = 0; first < count; first += stretch) {
      work(first, std::min(first + stretch, count));
      if (cost >= kLeastParallelCost) poll();
    }
  }

  static constexpr double kLeastParallelCost = 1 << 19;
  static constexpr int kMostThreads = 256;
};

// A matrix of this many weights (16 MiB) is read from memory, and is dear to pack.
constexpr double kUncachedWeights = 1 << 22;

// What reading or drawing one unit costs, in multiply-adds.
constexpr double kReadCost = 16, kDrawCost = 128;

// Bringing a weight from an outer cache, in multiply-adds.
constexpr double kFetchCost = 4;

inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
inline int width_at(int64_t first, int64_t size) {
  return int(std::min<int64_t>(kTile, size - first));
}
inline int64_t tiles_of(const Layer& layer) { return divide_up(layer.units, kTile); }
// A group is 64 sites of a categorical layer, which fill whole tiles. In any other it is a tile.
inline int64_t groups_of(const Layer& layer) { return divide_up(layer.sites(), kTile); }

}  // namespace fastrbm::cpu
