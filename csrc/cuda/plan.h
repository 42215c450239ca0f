// The launch arithmetic: how a problem is divided among blocks, warps and shared memory.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/problem.h"

namespace fastrbm::cuda {

struct Plan {
  // `kinds` and `sends_bits` have an entry for each layer. A team takes `groups` times 16 chains.
  // In tempering, it may own `whole` ladders, and otherwise they lie anywhere.
  // The biases of a plain problem may differ `by_row`.
  Plan(int device, int rows, const std::vector<int>& sizes, const std::vector<int>& kinds,
       const std::vector<bool>& sends_bits, int terms, bool plain, bool by_row, int team,
       int groups, int rungs, bool whole);

  int device;
  Problem problem = {};  // without its tensors
  int64_t blocks = 0;
  int warps = 0;  // for each group
  int shared_bytes = 0, most_shared_bytes = 0;
  int64_t packed_bytes = 0;
  int64_t kept_values = 0;  // what Ladder::kept or Schedule::kept needs

  bool fits = false;           // The device can run it.
  bool is_busy = false;        // It has enough tiles for so large a team.
  bool has_room = false;       // All the blocks run at once, a processor each.
  bool holds_weights = false;  // No weight is read from global memory after the start.
};

// Returns a problem with these sizes, without its tensors.
Problem outline(int rows, const std::vector<int>& sizes);

// The narrowest scope that takes any layers of these kinds.
Scope scope_of(const std::vector<int>& kinds);

// The rows of `Problem::sums` that `score` needs.
int score_parts(const Problem& problem);

// The kind of torch device that the kernels take.
const char* device_type();

// Each of these throws std::runtime_error if CUDA reports an error.
void check_device(int device);
int resident_clusters(const Plan& plan);  // how many of its clusters can sweep at once
void pack(const Plan& plan, const Problem& problem, void* stream);
void sweep(const Plan& plan, const Problem& problem, const Schedule& schedule, void* stream);
void temper(const Plan& plan, const Problem& problem, const Ladder& ladder, void* stream);
void score(int device, const Problem& problem, float* out, void* stream);
void gather_rows(int device, const Gathering& job, void* stream);
void exchange(int device, const Swaps& swaps, const std::vector<Rows>& tensors, void* stream);

}  // namespace fastrbm::cuda
