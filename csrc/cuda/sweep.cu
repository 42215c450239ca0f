// Many sweeps in one launch. Chains do not meet, so teams need no barrier between them.
#include "cuda/launch.h"
#include "cuda/sweep.h"

namespace fastrbm::cuda {
namespace {

// Inference often holds all the visibles, and a tile that is held needs no fields.
__device__ __forceinline__ bool is_held(const Problem& problem, const Worker& worker, Tile tile) {
  if (!problem.layers[tile.layer].held.data) return false;
  bool held = true;
  for_each_site<Row<>>(problem, tile.layer, worker, tile.number,
                       [&](const auto& row, Site site) { held &= row.held(site.unit); });
  return __all_sync(0xFFFFFFFF, held);
}

template <Mode kMode>
__device__ __forceinline__ Step step_at(const Problem& problem, const Schedule& schedule, Key key,
                                        int i) {
  const int64_t number = schedule.first_step + i;
  Step step = {key_at(key, number, 0), {}, {}, i == 0};
  if (kMode == Mode::kAnneal) {
    step.before[0] = step.before[1] = read_beta(problem, schedule.betas + number);
    step.after[0] = step.after[1] = read_beta(problem, schedule.betas + number + 1);
  }
  return step;
}

template <Mode kMode, Scope kScope>
__global__ void __launch_bounds__(most_warps(kScope) * kWarp, 1)
    sweeps(const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule) {
  const Key key = kMode == Mode::kMeanField ? Key{} : read_key(schedule.key);
  Sweeper<kMode, kScope> sweeper(problem);
  const Worker& worker = sweeper.worker;
  double log_weights[2] = {};
  sweeper.start(step_at<kMode>(problem, schedule, key, 0));
  sweeper.begin();

  for (int i = 0; i < schedule.steps; ++i) {
    Step step = step_at<kMode>(problem, schedule, key, i);
    const bool last = i == schedule.steps - 1;
#pragma unroll 1
    for (int lowest = 1; lowest >= 0; --lowest) {
      step.final_half = lowest == 0 && last;
      for_each_tile(problem, worker, lowest, [&](Tile tile) {
        Values values = {}, noise = {};
        if constexpr (kMode == Mode::kMeanField) {
          // A held end is read in the first step, and written in the last.
          const Span free = sweeper.free_tiles(problem.layers[tile.layer]);
          if ((tile.number < free.begin || tile.number >= free.end) && i > 0 && !last) return;
          if (!is_held(problem, worker, tile)) {
            sweeper.gather_means(values, schedule.kept, step, tile);
          }
        } else {
          sweeper.draw_noise(noise, step, tile);
          sweeper.gather(values, step, tile);
        }
        sweeper.update(values, noise, step, tile, log_weights);
        if (last) sweeper.write_state(values, tile);
      });
      if (!step.final_half) sweeper.team.end_half();
    }
  }
  sweeper.team.sync();
  sweeper.spoil_results();
  if (kMode == Mode::kAnneal) {
    FASTRBM_UNROLL
    for (int chain = 0; chain < 2; ++chain) {
      if (sweeper.spoiled(chain)) log_weights[chain] = NAN;
    }
    require(is_finite(float(log_weights[0] + log_weights[1])), 0.0f, problem, Fault::kResult, 0);
    worker.give(problem, problem.sums, log_weights, schedule.first_step == 0);
  }
}

template <Mode kMode>
auto kernel_for(Scope scope) {
  if constexpr (kMode != Mode::kMeanField) {
    if (scope == Scope::kPlain) return sweeps<kMode, Scope::kPlain>;
  }
  return scope == Scope::kAny ? sweeps<kMode, Scope::kAny> : sweeps<kMode, Scope::kLight>;
}

}  // namespace

void sweep(const Plan& plan, const Problem& problem, const Schedule& schedule, void* stream) {
  const auto kernel = !schedule.key    ? kernel_for<Mode::kMeanField>(problem.scope)
                      : schedule.betas ? kernel_for<Mode::kAnneal>(problem.scope)
                                       : kernel_for<Mode::kGibbs>(problem.scope);
  launch(kernel, plan, stream, problem, schedule);
}

int resident_clusters(const Plan& plan) {
  // Annealing takes the most registers, and as many as tempering.
  const auto kernel = kernel_for<Mode::kAnneal>(plan.problem.scope);
  int clusters = 0;
  configure(kernel, plan.device, shape_of(plan), nullptr, [&](const cudaLaunchConfig_t* config) {
    // A device may refuse a cluster of more than 8.
    if (cudaOccupancyMaxActiveClusters(&clusters, kernel, config) == cudaSuccess) return;
    cudaGetLastError();
    clusters = 0;
  });
  return clusters;
}

}  // namespace fastrbm::cuda
