// How a call runs: its kernels, its threads, and how it is stopped. None of this changes a result,
// except that instruction sets round differently.
#pragma once

#include <algorithm>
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

// How sums over binary layers are formed, and what threads divide. Tests force each choice.
enum class Method { kAutomatic, kLists, kTables };
enum class Split { kAutomatic, kRows, kTiles };

struct Runtime {
  const Kernels* kernels = nullptr;
  ParallelFor parallel_for = nullptr;  // null: run serially
  int threads = 1;
  Method method = Method::kAutomatic;
  Split split = Split::kAutomatic;
  // Called on the caller's thread between short stretches of work. It throws to stop the call.
  std::function<void()> poll = [] {};

  // Runs task(i), which must not throw, for i in [0, count). `cost` is the work in all of them, in
  // multiply-adds; too little is not worth waking the threads for.
  template <class Task>
  void each(int64_t count, double cost, const Task& task) const {
    auto body = [](int64_t begin, int64_t end, void* context) {
      for (int64_t i = begin; i < end; ++i) (*static_cast<const Task*>(context))(i);
    };
    void* context = const_cast<Task*>(&task);
    if (!parallel_for || threads == 1 || count == 1 || cost < kLeastParallelCost) {
      body(0, count, context);
    } else if (parallel_for(0, count, 1, body, context) != 0) {
      throw std::runtime_error("torch_parallel_for failed");
    }
  }

  static constexpr double kLeastParallelCost = 1 << 19;
};

// What reading or drawing one unit costs, in multiply-adds.
constexpr double kReadCost = 16, kDrawCost = 128;

inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
inline int64_t tiles_of(const Layer& layer) { return divide_up(layer.units, kTile); }

}  // namespace fastrbm::cpu
