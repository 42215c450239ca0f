// Many sweeps of a model with a categorical layer in one launch. A block owns its rows, so a
// barrier of the block is all that parts finding the fields, updating the units and swapping the
// replicas.
#include <algorithm>
#include <utility>

#include "cuda/ladder.h"
#include "cuda/launch.h"
#include "cuda/site_updates.h"

namespace fastrbm::cuda {
namespace {

template <Scope kScope>
struct Sweeps {
  Block block;
  const Schedule& schedule;
  const Ladder& ladder;

  __device__ __forceinline__ bool tempers() const { return ladder.betas != nullptr; }

  __device__ __forceinline__ Mode mode() const {
    if (!schedule.key) return Mode::kMeanField;
    return schedule.betas || tempers() ? Mode::kAnneal : Mode::kGibbs;
  }

  // Calls visit(strand) for this thread's strands, and waits for the block.
  template <class Visit>
  __device__ __forceinline__ void for_each_strand(Visit visit) const {
    const int rows = block.rows(), strands = block.sites.strands;
    for (int i = threadIdx.x; i < block.groups() * strands * kGroup; i += blockDim.x) {
      const int member = i % kGroup, group = i / kGroup / strands, place = group * kGroup + member;
      const uint32_t row = block.row(place < rows ? place : rows - 1);
      const uint32_t slot = tempers() ? ladder.slots[row] : row;
      visit(Strand{group, member, i / kGroup % strands, row, slot, place < rows});
    }
    __syncthreads();
  }

  // Calls visit(row) for this thread's replicas, and waits for the block.
  template <class Visit>
  __device__ __forceinline__ void for_each_replica(Visit visit) const {
    for (int place = threadIdx.x; place < block.rows(); place += blockDim.x) {
      visit(block.row(place));
    }
    __syncthreads();
  }

  // In tempering, a step that `weighs` leads to the partner's rung, and any other stays.
  __device__ __forceinline__ Step step_of(const Strand& strand, int64_t number, bool weighs) const {
    const Problem& problem = block.problem;
    Step step = {schedule.key ? key_at(read_key(schedule.key), number, 0) : Key{}, {}, {}, false};
    if (tempers()) {
      const uint32_t goal =
          weighs ? partner_of(strand.slot, uint64_t(*ladder.parity) + number, problem)
                 : strand.slot;
      step.before[0] = beta_of(strand.slot, problem, ladder);
      step.after[0] = beta_of(goal, problem, ladder);
    } else if (schedule.betas) {
      step.before[0] = read_beta(problem, schedule.betas + number);
      step.after[0] = read_beta(problem, schedule.betas + number + 1);
    }
    return step;
  }

  __device__ __forceinline__ void start() const {
    if (tempers()) {
      for_each_replica([&](uint32_t row) {
        ladder.slots[row] = row;
        start_records(block.problem, ladder, row);
      });
    }
    for_each_strand([&](const Strand& strand) {
      const Step step = step_of(strand, 0, false);
      for (int index = 0; index < block.problem.n_layers; ++index) {
        start_layer<kScope>(block, index, strand, step, mode());
      }
    });
  }

  // Updates the layers `lowest`, `lowest + 2` and so on.
  __device__ __forceinline__ void update(int64_t number, int lowest, Duty duty) const {
    const Problem& problem = block.problem;
    for_each_strand([&](const Strand& strand) {
      const Step step = step_of(strand, number, duty.weighs);
      double gain = 0;
      for (int index = lowest; index < problem.n_layers; index += 2) {
        if (mode() == Mode::kAnneal) {
          gain += update_layer<Mode::kAnneal, kScope>(block, index, strand, step, duty);
        } else if (mode() == Mode::kGibbs) {
          update_layer<Mode::kGibbs, kScope>(block, index, strand, step, duty);
        } else {
          update_layer<Mode::kMeanField, kScope>(block, index, strand, step, duty);
        }
      }
      if (!duty.weighs || !strand.real) return;
      require(is_finite(float(gain)), 0.0f, problem, Fault::kResult, 0);
      double& total = problem.sums[int64_t(strand.number) * problem.rows + strand.slot];
      total = lowest == 1 && (tempers() || number == 0) ? gain : total + gain;
    });
  }

  // Both replicas of a pair add the same numbers in the same order, and so decide alike.
  __device__ __forceinline__ void swap_slots(int64_t round) const {
    const Problem& problem = block.problem;
    for_each_replica([&](uint32_t row) {
      const uint32_t slot = ladder.slots[row],
                     partner = partner_of(slot, uint64_t(*ladder.parity) + round, problem);
      double log_ratio = 0;
      for (int64_t i = 0; i < block.sites.strands; ++i) {
        log_ratio +=
            problem.sums[i * problem.rows + slot] + problem.sums[i * problem.rows + partner];
      }
      const Key key = key_at(read_key(schedule.key), round, problem.n_layers);
      const uint32_t to = accepts(log_ratio, key, slot < partner ? slot : partner) ? partner : slot;
      ladder.slots[row] = to;
      record(problem, ladder, row, slot, to, round == ladder.rounds - 1);
    });
  }

  __device__ __forceinline__ void half_sweep(int64_t number, int lowest) const {
    for (int index = lowest; index < block.problem.n_layers; index += 2) {
      find_fields(block, index, mode() == Mode::kMeanField, number == 0);
    }
    __syncthreads();
    // The even layers' fields serve both before the swaps and after them.
    const bool swaps = tempers() && lowest == 0;
#pragma unroll 1
    for (int pass = 0; pass <= int(swaps); ++pass) {
      if (pass == 1) swap_slots(number);
      update(number, lowest, {pass == int(swaps), mode() == Mode::kAnneal && pass == 0});
    }
  }

  __device__ __forceinline__ void finish() const {
    for_each_strand([&](const Strand& strand) {
      if (!strand.real) return;
      for (int index = 0; index < block.problem.n_layers; ++index) {
        write_layer(block, index, strand, mode());
      }
    });
  }
};

static_assert(sizeof(Problem) + sizeof(Sites) + sizeof(Schedule) + sizeof(Ladder) <= 4096);

template <Scope kScope>
__global__ void __launch_bounds__(most_site_threads(kScope), 1)
    site_sweeps(const __grid_constant__ Problem problem, const __grid_constant__ Sites sites,
                const __grid_constant__ Schedule schedule, const __grid_constant__ Ladder ladder) {
  const Sweeps<kScope> sweeps = {{problem, sites}, schedule, ladder};
  if (schedule.first_step == 0) sweeps.start();
  for (int64_t half = 0; half < 2 * int64_t(schedule.steps); ++half) {
    sweeps.half_sweep(schedule.first_step + half / 2, 1 - half % 2);
  }
  if (sites.finishes) sweeps.finish();
}

}  // namespace

SitePlan::SitePlan(int device, int rows, const std::vector<int>& sizes,
                   const std::vector<int>& kinds, const std::vector<int>& categories, int rungs,
                   bool mean_field)
    : device(device) {
  const auto is_layer = [](int units, int each) {
    return units > 0 && each > 0 && units % each == 0;
  };
  if (rows < 1 || rungs < 1 || rows % rungs != 0 || sizes.size() < 2 ||
      !std::equal(sizes.begin(), sizes.end(), categories.begin(), categories.end(), is_layer)) {
    throw std::invalid_argument("the sizes of a plan do not fit together");
  }
  if (sizes.size() > size_t(kMostLayers)) return;
  problem.rows = rows;
  problem.rungs = rungs;
  problem.chains = rows / rungs;
  problem.n_layers = int(sizes.size());
  problem.scope = scope_of(kinds);
  const int most_threads = most_site_threads(problem.scope);
  int64_t most_columns = 0, busy = 0;  // `busy` counts the threads that one group has work for.
  for (int i = 0; i < problem.n_layers; ++i) {
    problem.layers[i].units = sizes[i];
    sites.layers[i].categories = categories[i];
    sites.layers[i].columns = sizes[i] / categories[i];
    most_columns = std::max<int64_t>(most_columns, sites.layers[i].columns);
    busy = std::max({busy, int64_t(sizes[i]), kGroup * most_columns});
  }
  // A block takes further groups only while it has idle threads and each processor gets a block.
  const int64_t each = rows / kGroup / attribute(cudaDevAttrMultiProcessorCount, device);
  const int64_t wanted = std::max<int64_t>(std::min(most_threads / busy, each), 1) * kGroup;
  sites.block_rows = int(std::max<int64_t>(wanted / rungs, 1) * rungs);
  const int64_t groups = divide_up(sites.block_rows, kGroup);
  if (groups * busy > INT32_MAX - most_threads) return;  // A block counts in 32 bits.
  blocks = int(divide_up(rows, sites.block_rows));
  threads = int(std::min<int64_t>(divide_up(groups * busy, kWarp) * kWarp, most_threads));
  sites.strands = int(std::clamp<int64_t>(threads / (groups * kGroup), 1, most_columns));
  const auto reserve = [&](bool needed, int width) {
    return needed ? std::exchange(sites.block_quads, sites.block_quads + groups * width) : 0;
  };
  for (int i = 0; i < problem.n_layers; ++i) {
    SiteLayer& layer = sites.layers[i];
    layer.fields = reserve(true, sizes[i]);
    layer.values = reserve(mean_field || layer.categories == 1, sizes[i]);
    layer.picks = reserve(layer.categories > 1, layer.columns);
    layer.settled = reserve(mean_field, sizes[i]);
  }
  scratch_values = blocks * sites.block_quads * kGroup;
  fits = true;
}

void sweep_sites(const SitePlan& plan, const Problem& problem, const Sites& sites,
                 const Schedule& schedule, const Ladder& ladder, void* stream) {
  const auto kernel =
      problem.scope == Scope::kAny ? site_sweeps<Scope::kAny> : site_sweeps<Scope::kLight>;
  launch(kernel, plan.device, {dim3(unsigned(plan.blocks)), plan.threads}, stream, problem, sites,
         schedule, ladder);
}

}  // namespace fastrbm::cuda
