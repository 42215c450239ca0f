// Parallel tempering. A replica stays with its lanes, and only its slot moves, as in ladder.h.
//
// Swaps need the gains of two replicas. So the work is cut into turns, each of which ends one round
// with the swaps and the even draws, and takes the next as far as its gains. If a team owns
// whole ladders, a barrier is enough between turns. Otherwise each turn is a launch.
#include "cuda/ladder.h"
#include "cuda/launch.h"
#include "cuda/sweep.h"

namespace fastrbm::cuda {
namespace {

// Between launches, a slot's top bit says that its replica is spoiled.
constexpr uint32_t kSpoiled = 1u << 31;

template <Scope kScope>
struct Tempering {
  Sweeper<Mode::kAnneal, kScope> sweeper;
  const Problem& problem;
  const Ladder& ladder;

  __device__ __forceinline__ Tempering(const Problem& given, const Ladder& rungs)
      : sweeper(given), problem(given), ladder(rungs) {}

  // In each block, the last warp of a group seats its replicas. Lanes i and i + 16 serve replica i.
  __device__ __forceinline__ bool seats() const { return sweeper.worker.turn(1) == 0; }
  __device__ __forceinline__ int place() const { return sweeper.worker.lane % kChains; }
  __device__ __forceinline__ int& row() const { return sweeper.team.header().rows[place()]; }
  __device__ __forceinline__ Seat& seat(int place) const {
    return sweeper.team.header().seats[place];
  }

  __device__ __forceinline__ Seat seat_in(uint32_t slot, uint32_t parity) const {
    const uint32_t partner = partner_of(slot, parity, problem);
    return {slot, beta_of(slot, problem, ladder), beta_of(partner, problem, ladder)};
  }

  // (slots, team) of them. In turn, as one block may give the next before another has read these.
  __device__ __forceinline__ double* gains_of(int64_t round, uint32_t slot) const {
    return problem.sums + (round % 2 * problem.rows + slot) * problem.team;
  }

  __device__ __forceinline__ void take_seats() {
    if (seats() && sweeper.worker.lane < kChains) {
      const int own = row() = row_in(problem, sweeper.worker.group * kChains + place());
      const uint32_t parity = *ladder.parity & 1;
      if (place() == 0) {
        sweeper.team.header().key = read_key(ladder.key);
        sweeper.team.header().parity = parity;
      }
      const bool resumes = ladder.first_turn > 0;
      const uint32_t slot = own < 0 ? problem.rows - 1 : resumes ? ladder.slots[own] : own;
      seat(place()) = seat_in(slot & ~kSpoiled, parity);
      if (slot & kSpoiled) sweeper.team.header().spoiled[place()] = 1;
      if (!resumes && own >= 0 && sweeper.worker.rank == 0) start_records(problem, ladder, own);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void leave_seats() const {
    if (!seats() || sweeper.worker.lane >= kChains || sweeper.worker.rank > 0 || row() < 0) return;
    const uint32_t mark = sweeper.team.header().spoiled[place()] ? kSpoiled : 0;
    ladder.slots[row()] = seat(place()).slot | mark;
  }

  // The step from each replica's rung to its partner's, or else to its own.
  __device__ __forceinline__ Step step_of(int64_t round, bool stays) {
    Step step = {key_at(sweeper.team.header().key, round, 0), {}, {}, round == 0 && !stays};
    FASTRBM_UNROLL
    for (int chain = 0; chain < 2; ++chain) {
      const Seat own = seat(sweeper.worker.lane / 4 + 8 * chain);
      sweeper.worker.slots[chain] = own.slot;
      step.before[chain] = own.before;
      step.after[chain] = stays ? own.before : own.after;
    }
    return step;
  }

  __device__ __forceinline__ void weigh(const Values& fields, const Step& step, Tile tile,
                                        double (&gains)[2]) const {
    sweeper.for_each_value(tile, [&](const auto& row, Site site) {
      const Move move(row, site, step, fields[site.chain][site.word]);
      const bool held = row.held(site.unit);
      const float gain = move.gain(row.start(site.unit, held), held, false);
      gains[site.chain] += site.real ? gain : 0.0f;
    });
  }

  // Adds up the block's share of each replica's gain, and waits for the team.
  __device__ __forceinline__ void give(const double (&gains)[2], int64_t round) const {
    const Worker& worker = sweeper.worker;
    double* parts = sweeper.team.gains();
    FASTRBM_UNROLL
    for (int chain = 0; chain < 2; ++chain) {
      const double sum = sum_of_chain(gains[chain]);
      if (worker.lane % 4 == 0) parts[worker.warp * kChains + worker.lane / 4 + 8 * chain] = sum;
    }
    __syncthreads();
    if (seats() && worker.lane < kChains && row() >= 0) {
      double sum = 0;
      for (int warp = 0; warp < worker.warps; ++warp) sum += parts[warp * kChains + place()];
      gains_of(round, seat(place()).slot)[worker.rank] = sum;
    }
    sweeper.team.sync();
  }

  // Draws the odd layers and gives the gains. It keeps the even layers' fields, and in the last
  // round the odd draws, as their slots are not yet known.
  __device__ __forceinline__ void begin_round(int64_t round) {
    const Step step = step_of(round, false);
    double gains[2] = {};
#pragma unroll 1
    for (int lowest = 1; lowest >= 0; --lowest) {
      for_each_tile(problem, sweeper.worker, lowest, [&](Tile tile) {
        Values values, noise = {};
        if (lowest == 1) sweeper.draw_noise(noise, step, tile);
        sweeper.gather(values, step, tile);
        if (lowest == 1) sweeper.update(values, noise, step, tile, gains);
        if (lowest == 0 || round == ladder.rounds - 1) sweeper.keep(values, ladder.kept, tile);
        if (lowest == 0) weigh(values, step, tile, gains);
      });
      if (lowest == 1) sweeper.team.end_half();
    }
    give(gains, round);
  }

  // One lane gets ready to stay and the other to move, so that no load waits for the decision. Both
  // replicas of a pair add the same numbers in the same order, and so decide alike.
  __device__ __forceinline__ void swap_seats(int64_t round) const {
    const Worker& worker = sweeper.worker;
    uint32_t from = 0, to = 0;
    bool wins = false;
    if (seats()) {
      from = seat(place()).slot;
      const uint32_t parity = sweeper.team.header().parity + uint32_t(round);
      const uint32_t partner = partner_of(from, parity, problem);
      const bool moves = worker.lane >= kChains, real = row() >= 0;
      to = moves ? partner : from;
      const double* gains = gains_of(round, to);
      double parts[kMostTeam], log_ratio = 0;
      FASTRBM_UNROLL
      for (int i = 0; i < kMostTeam; ++i) parts[i] = real && i < problem.team ? gains[i] : 0;
      const Seat next = seat_in(to, parity + 1);
      const double bar = least_log_ratio(key_at(sweeper.team.header().key, round, problem.n_layers),
                                         from < partner ? from : partner);
      FASTRBM_UNROLL
      for (int i = 0; i < kMostTeam; ++i) log_ratio += parts[i];
      log_ratio += __shfl_xor_sync(0xFFFFFFFF, log_ratio, kChains);
      require(is_finite(float(log_ratio)), 0.0f, problem, Fault::kResult, 0);
      wins = real && moves == (bar < log_ratio);
      __syncwarp();
      if (wins) seat(place()) = next;
    }
    __syncthreads();
    if (wins && worker.rank == 0)
      record(problem, ladder, row(), from, to, round == ladder.rounds - 1);
  }

  __device__ __forceinline__ void end_round(int64_t round) {
    swap_seats(round);
    Step step = step_of(round, true);
    const bool last = step.final_half = round == ladder.rounds - 1;
#pragma unroll 1
    for (int lowest = last; lowest >= 0; --lowest) {
      for_each_tile(problem, sweeper.worker, lowest, [&](Tile tile) {
        Values values, noise;
        sweeper.fetch(values, ladder.kept, tile);
        if (lowest == 0) {
          double unused[2] = {};
          sweeper.draw_noise(noise, step, tile);
          sweeper.update(values, noise, step, tile, unused);
        }
        if (last) sweeper.write_state(values, tile);
      });
    }
    if (!last) sweeper.team.end_half();
  }
};

template <Scope kScope>
__global__ void __launch_bounds__(most_warps(kScope) * kWarp, 1)
    tempered_sweeps(const __grid_constant__ Problem problem,
                    const __grid_constant__ Ladder ladder) {
  Tempering<kScope> tempering(problem, ladder);
  tempering.take_seats();
  if (ladder.first_turn == 0) tempering.sweeper.start(tempering.step_of(0, false));
  tempering.sweeper.begin();
  for (int i = 0; i < ladder.turns; ++i) {
    const int64_t turn = ladder.first_turn + i;
    if (turn > 0) tempering.end_round(turn - 1);
    if (turn < ladder.rounds) tempering.begin_round(turn);
  }
  if (ladder.first_turn + ladder.turns > ladder.rounds) {
    tempering.sweeper.spoil_results();
  } else {
    tempering.leave_seats();
  }
}

}  // namespace

void temper(const Plan& plan, const Problem& problem, const Ladder& ladder, void* stream) {
  const auto kernel = problem.scope == Scope::kPlain   ? tempered_sweeps<Scope::kPlain>
                      : problem.scope == Scope::kLight ? tempered_sweeps<Scope::kLight>
                                                       : tempered_sweeps<Scope::kAny>;
  launch(kernel, plan, stream, problem, ladder);
}

}  // namespace fastrbm::cuda
