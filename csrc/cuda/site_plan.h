// How the sweeps of a model with a categorical layer are divided among blocks and threads.
//
// A block owns a few rows, or in tempering whole ladders, in groups of four. A layer's columns are
// its sites if it has any, and otherwise its units.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/problem.h"

namespace fastrbm::cuda {

constexpr int kGroup = 4;
constexpr int most_site_threads(Scope scope) { return scope == Scope::kAny ? 384 : 512; }

// A value for each row of a group.
template <class T>
struct alignas(16) Quad {
  T rows[kGroup];
};

// What a `Layer` lacks. Its clamp has a column for each site, its `state` is absent unless that
// holds probabilities, and a sampler's `out` takes int64 indices.
struct SiteLayer {
  int columns, categories;   // 1 category: the layer has no sites
  Operand<int64_t> indices;  // the start
  const float* weights[2];   // from below and from above, as contiguous (their units, own units)
  // In quads, into a block's scratch, as [group][unit], or for the picks [group][site].
  int64_t fields;   // A unit's field, and once it is updated, its value. Sites keep their fields.
  int64_t values;   // What a unit sends. Sites have these only in mean field.
  int64_t picks;    // The unit that a site has picked.
  int64_t settled;  // In mean field, what a unit gets from its neighbours' held ends.
};

struct Sites {
  int block_rows;
  int strands;    // the threads that share the updates of a row, each with a row of `Problem::sums`
  bool finishes;  // whether this is a call's last launch, which writes the results
  int64_t block_quads;
  Quad<float>* scratch;  // It carries the state from one launch of a call to the next.
  SiteLayer layers[kMostLayers];
};

struct SitePlan {
  // `sizes` counts units. Only tempering has more than one rung.
  SitePlan(int device, int rows, const std::vector<int>& sizes, const std::vector<int>& kinds,
           const std::vector<int>& categories, int rungs, bool mean_field);

  int device;
  Problem problem = {};  // These two are without their tensors.
  Sites sites = {};
  int blocks = 0, threads = 0;
  int64_t scratch_values = 0;
  bool fits = false;
};

// It tempers if the ladder has betas. Throws std::runtime_error if CUDA reports an error.
void sweep_sites(const SitePlan& plan, const Problem& problem, const Sites& sites,
                 const Schedule& schedule, const Ladder& ladder, void* stream);

}  // namespace fastrbm::cuda
