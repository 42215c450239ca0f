// The real launch arithmetic on the emulation's device, without any kernel. cuda_plans.py builds
// it.
#include "cuda/plan.cu"

namespace fastrbm::cuda {

int resident_clusters(const Plan& plan) {
  const auto kernel = +[] {};
  int clusters = 0;
  configure(kernel, plan.device, shape_of(plan), nullptr, [&](const cudaLaunchConfig_t* config) {
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, config), "counting clusters");
  });
  return clusters;
}

struct Summary {
  bool fits, is_busy, has_room;
  int64_t weight_bytes, streamed_bytes;
};

extern "C" const int most_groups = kMostGroups;

// For layers that all send bits. In a sweep, each group reads every chunk of every tile once.
extern "C" Summary summarise(int rows, int layers, const int* sizes, const int* kinds, int terms,
                             bool by_row, int team, int groups, int rungs, bool whole) {
  Plan plan(0, rows, {sizes, sizes + layers}, {kinds, kinds + layers},
            std::vector<bool>(layers, true), terms, true, by_row, team, groups, rungs, whole);
  Summary summary = {plan.fits, plan.is_busy, plan.has_room, 0, 0};
  for_each_link(plan.problem, [&](Layer& layer, Link& link, Layer&) {
    const int64_t bytes =
        plan.blocks / team * groups * layer.tiles * link.width * kWarp * sizeof(Fragment);
    summary.weight_bytes += bytes * link.depth;
    summary.streamed_bytes += bytes * (link.depth - link.cached_depth);
  });
  return summary;
}

}  // namespace fastrbm::cuda
