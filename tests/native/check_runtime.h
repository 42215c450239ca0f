// Methods, grids, splits and threads change no bit of a result, and a poll can stop a call.
#pragma once

#include <thread>

#include "calls.h"
#include "effort.h"
#include "report.h"

namespace check {

inline long parallel_calls = 0;

// As torch_parallel_for: a contiguous range for each thread, the first on the caller's.
template <int Threads>
int32_t parallel_for(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                     void* context) {
  ++parallel_calls;
  const int64_t chunk = cpu::divide_up(end - begin, Threads);
  std::vector<std::thread> threads;
  for (int64_t first = begin + chunk; first < end; first += chunk) {
    threads.emplace_back(body, first, std::min(first + chunk, end), context);
  }
  body(begin, begin + chunk, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

inline cpu::Runtime with_threads(cpu::Runtime runtime, int threads) {
  runtime.threads = threads;
  runtime.parallel_for = threads == 2 ? parallel_for<2> : parallel_for<5>;
  return runtime;
}

inline void the_runtime_changes_no_bit(Report& report, const cpu::Runtime& runtime) {
  // Each has enough work that the engine wakes the threads.
  const Recipe recipes[] = {
      {"BB", {260, 130}, 1, 37},
      {"BB", {1100, 500}, 1, 1},  // in place, as are the next two
      {"BBB", {257, 330, 260}, 1, 3, kClamped},
      {"GBB", {330, 200, 130}, 2, 5, kScaled},
      {"BB", {9, 5}, 1, 1100, kClamped},  // more rows than two blocks hold
      {"GB", {130, 65}, 5, 7, kScaled | kAwkward},
      {"DD", {130, 65}, 3, 7, kScaled | kClamped | kAwkward},
      {"BBGB", {65, 130, 63, 7}, 3, 13, kScaled | kClamped | kAwkward},
  };
  const std::vector<float> betas = {0.5f, 0.6f, 0.8f, 1};
  for (const Recipe& recipe : recipes) {
    const Model model = make_model(recipe);
    for (const Op op : ops_for(model)) {
      report.subject = name_of(op) + (" on " + recipe.name());
      const Result serial = call(op, model, runtime, {5, 6}, betas);
      parallel_calls = 0;
      for (int i = 1; i < 27; ++i) {
        const int method = i % 3, split = i / 3 % 3, threads[] = {1, 2, 5};
        // A Latin square, in which each two settings still meet once.
        if (kBrief && (method + split) % 3 != i / 9) continue;
        cpu::Runtime other = with_threads(runtime, threads[i / 9]);
        other.method = cpu::Method(method);
        other.split = cpu::Split(split);
        other.grid = i % 2 ? cpu::Grid::kCoarse : cpu::Grid::kFine;
        report.expect(same_bits(serial, call(op, model, other, {5, 6}, betas)),
                      "method %d, split %d, grid %d and %d threads change the result", method,
                      split, int(other.grid), other.threads);
      }
      report.expect(parallel_calls > 0, "no thread was used");
    }
  }
}

// Stopping at each poll in turn lets LeakSanitizer see every way out.
inline void any_poll_can_stop_a_call(Report& report, const cpu::Runtime& runtime) {
  struct Stop {};
  const Model model = make_model({"GB", {65, 7}, 2, 35});
  for (const Op op : ops_for(model)) {
    report.subject = name_of(op);
    int polls = 0, last = -1;
    const std::thread::id caller = std::this_thread::get_id();
    cpu::Runtime polling = with_threads(runtime, 2);
    polling.poll = [&] {
      report.expect(std::this_thread::get_id() == caller, "a worker polled");
      if (++polls == last) throw Stop();
    };
    call(op, model, polling);
    report.expect(polls > 0, "it never polled");
    for (last = polls; last > 0; --last) {
      bool stopped = false;
      try {
        polls = 0;
        call(op, model, polling);
      } catch (const Stop&) {
        stopped = true;
      }
      report.expect(stopped, "poll %d did not stop it", last);
    }
  }
}

}  // namespace check
