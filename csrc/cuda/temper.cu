// Parallel tempering. A replica stays with its lanes, and only its slot moves, as in ladder.h.
//
// Swaps need the gains of two replicas. So the work is cut into turns, each of which ends one round
// with the swaps and the even draws, and takes the next as far as its gains. If a cluster owns
// whole ladders, a barrier is enough between turns. Otherwise each turn is a launch.
#include "cuda/ladder.h"
#include "cuda/launch.h"
#include "cuda/sweep.h"

namespace fastrbm::cuda {
namespace {

// In turn, as one block may give the next round's gains before another has read these.
__device__ __forceinline__ double* gains_of(int64_t round, const Problem& problem,
                                            const Worker& worker) {
  return problem.sums + round % 2 * problem.team * worker.warps * problem.rows;
}

// Of all the lanes that work on a replica, one keeps its records.
__device__ __forceinline__ bool keeps_records(const Worker& worker, int chain) {
  return worker.real[chain] && worker.rank == 0 && worker.warp == 0 && worker.lane % 4 == 0;
}

// Both replicas of a pair add the same numbers in the same order, and so decide alike.
__device__ __forceinline__ void swap_slots(const Problem& problem, const Ladder& ladder,
                                           Worker& worker, int64_t round, Key key) {
  const double* gains = gains_of(round, problem, worker);
  FASTRBM_UNROLL
  for (int chain = 0; chain < 2; ++chain) {
    const uint32_t slot = worker.slots[chain], partner = partner_of(slot, round, problem, ladder);
    const int parts = worker.real[chain] ? problem.team * worker.warps : 0;
    double log_ratio = 0;
    for (int64_t part = worker.lane % 4; part < parts; part += 4) {
      log_ratio += gains[part * problem.rows + slot] + gains[part * problem.rows + partner];
    }
    log_ratio = sum_of_chain(log_ratio);
    require(is_finite(float(log_ratio)), 0.0f, problem, Fault::kResult, 0);
    const uint32_t lower = slot < partner ? slot : partner;
    if (worker.real[chain] && accepts(log_ratio, key_at(key, 0, problem.n_layers), lower)) {
      worker.slots[chain] = partner;
    }
    if (keeps_records(worker, chain)) {
      record(problem, ladder, worker.rows[chain], slot, worker.slots[chain],
             round == ladder.rounds - 1);
    }
  }
}

template <bool kGaussian>
__device__ __forceinline__ void weigh(const Values& fields, const Problem& problem,
                                      const Worker& worker, const Step& step, Tile tile,
                                      double (&gains)[2]) {
  for_each_site<kGaussian>(
      problem, tile.layer, worker, tile.number, [&](const auto& row, Site site) {
        const Move<kGaussian> move(row, site, step, fields[site.chain][site.word]);
        const bool held = row.held(site.unit);
        const float gain = move.gain(row.start(site.unit, held), held, false);
        gains[site.chain] += site.real ? gain : 0.0f;
      });
}

// Draws the odd layers and gives the gains. It keeps the even layers' fields, and in the last round
// the odd draws, as their slots are not yet known.
__device__ __forceinline__ void begin_round(const Problem& problem, const Ladder& ladder,
                                            const Worker& worker, int64_t round) {
  Step step = {key_at(read_key(ladder.key), round, 0), {}, {}, round == 0};
  FASTRBM_UNROLL
  for (int chain = 0; chain < 2; ++chain) {
    const uint32_t slot = worker.slots[chain];
    step.before[chain] = beta_of(slot, problem, ladder);
    step.after[chain] = beta_of(partner_of(slot, round, problem, ladder), problem, ladder);
  }
  double gains[2] = {};
  for (int lowest = 1; lowest >= 0; --lowest) {
    for_each_tile(problem, worker, lowest, [&](Tile tile) {
      Values values;
      gather<Mode::kAnneal>(values, problem, worker, step, tile);
      if (lowest == 1) {
        update<Mode::kAnneal>(values, problem, worker, step, tile, gains);
        if (round < ladder.rounds - 1) return;
      } else if (problem.layers[tile.layer].gaussian()) {
        weigh<true>(values, problem, worker, step, tile, gains);
      } else {
        weigh<false>(values, problem, worker, step, tile, gains);
      }
      for_each_kept(values, ladder.kept, problem, worker, tile,
                    [](float x, float& kept) { kept = x; });
    });
    if (lowest == 0) worker.give(problem, gains_of(round, problem, worker), gains, true);
    sync_team(problem);
  }
}

__device__ __forceinline__ void end_round(const Problem& problem, const Ladder& ladder,
                                          Worker& worker, int64_t round) {
  Step step = {key_at(read_key(ladder.key), round, 0), {}, {}, false};
  swap_slots(problem, ladder, worker, round, step.key);
  FASTRBM_UNROLL
  for (int chain = 0; chain < 2; ++chain) {
    step.before[chain] = step.after[chain] = beta_of(worker.slots[chain], problem, ladder);
  }
  const bool last = round == ladder.rounds - 1;
  for (int lowest = last; lowest >= 0; --lowest) {
    for_each_tile(problem, worker, lowest, [&](Tile tile) {
      Values values;
      for_each_kept(values, ladder.kept, problem, worker, tile,
                    [](float& x, float kept) { x = kept; });
      double unused[2] = {};
      if (lowest == 0) update<Mode::kAnneal>(values, problem, worker, step, tile, unused);
      if (last) write_state(values, problem, worker, tile);
    });
  }
  sync_team(problem);
}

__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    tempered_sweeps(const __grid_constant__ Problem problem,
                    const __grid_constant__ Ladder ladder) {
  Worker worker(problem);
  FASTRBM_UNROLL
  for (int chain = 0; chain < 2; ++chain) {
    const uint32_t row = worker.rows[chain];
    if (ladder.first_turn > 0 && worker.real[chain]) worker.slots[chain] = ladder.slots[row];
    if (ladder.first_turn == 0 && keeps_records(worker, chain)) start_records(problem, ladder, row);
  }
  fill_cache<Mode::kAnneal>(problem, worker);

  for (int i = 0; i < ladder.turns; ++i) {
    const int64_t turn = ladder.first_turn + i;
    if (turn > 0) end_round(problem, ladder, worker, turn - 1);
    if (turn < ladder.rounds) begin_round(problem, ladder, worker, turn);
  }
  FASTRBM_UNROLL
  for (int chain = 0; chain < 2; ++chain) {
    if (keeps_records(worker, chain)) ladder.slots[worker.rows[chain]] = worker.slots[chain];
  }
}

}  // namespace

void temper(const Plan& plan, const Problem& problem, const Ladder& ladder, void* stream) {
  launch(tempered_sweeps, plan, stream, problem, ladder);
}

}  // namespace fastrbm::cuda
