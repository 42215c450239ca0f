// Dividing a call among threads and in time.
//
// Rows go through in teams of blocks, so scratch memory depends on neither rows nor steps. Either
// each thread takes a block through many sweeps (Split::kRows), or all threads share the tiles of
// each half-sweep (Split::kTiles), which costs barriers but reads each weight on one core only.
// A block holds all the rungs of its chains, so swaps never cross blocks.
#include "cpu/engine.h"

#include <atomic>

#include "cpu/block.h"
#include "cpu/narrow_scores.h"

namespace fastrbm::cpu {
namespace {

// Enough rows to pay for the tables, and few enough that a tile's sums (128 KiB) stay in L2.
constexpr int64_t kBlockRows = 512;
// A group of sites has the sums of many tiles.
constexpr int64_t kSiteRows = 128;
constexpr int64_t kListedRows = 32;  // to a task
// Where the weights are cheap to read again, mean field keeps a block's means in the cache instead.
constexpr double kLightWeights = 1 << 20;
constexpr int64_t kCachedMeans = 1 << 17, kLeastMeanRows = 48;

// Multiply-adds in a call that one block finishes before several are set up on other cores.
constexpr double kShortCall = 1 << 21;

// Multiply-adds in a sweep for which barriers are cheap.
constexpr double kLongSweep = 1 << 22;

// The same, for which sharing the tiles beats even thick blocks.
constexpr double kVeryLongSweep = 1 << 25;

// Storing this many packed weights costs more than the barriers of one sweep.
constexpr double kManyWeights = 1 << 18;
// The same for few rows, whose state is cheap to pass among threads.
constexpr double kSomeWeights = 1 << 15, kFewRows = 160;

// Panels that fit in no cache are packed afresh in a call of up to this many steps.
constexpr int64_t kUnstoredSteps = 3;

struct Plan {
  bool by_rows;
  bool stores_panels;
  int64_t blocks;  // to a team
  int64_t chains;  // to a block
};

Plan plan_for(const Network& network, int64_t steps) {
  const Runtime& runtime = network.runtime;
  const int64_t rows = network.problem.rows, threads = runtime.workers();
  const int64_t chains = network.chains();
  int64_t tiles = INT64_MAX, units = 0, most_rows = kBlockRows;
  bool in_place = false, relays = false;
  for (int l = 0; l < network.problem.n_layers; ++l) {
    units += tiles_of(network.problem.layers[l]) * kTile;
    in_place |= network.nodes[l].in_place;
    relays |= network.nodes[l].relay >= 0;
    tiles = std::min(tiles, groups_of(network.problem.layers[l]));
    if (network.problem.layers[l].categories > 4) most_rows = kSiteRows;
  }
  if (network.task == Task::kMeanField && network.weights() < kLightWeights)
    most_rows = std::min(most_rows, std::max(kCachedMeans / units / 12 * 12, kLeastMeanRows));
  const int64_t most_chains = std::max<int64_t>(most_rows / network.rungs(), 1);
  const double sweep = network.row_cost() * std::min(chains, most_chains) * network.rungs();
  // Thin blocks repeat the tables and the reading of the weights on every thread.
  const bool thin = rows < 64 * threads;
  // A few chains of many rungs may leave threads idle for more than an eighth of the time.
  const bool uneven = 7 * divide_up(chains, threads) * threads > 8 * chains;
  // One block needs each panel just once in a sweep, and packs it best just before, in the cache.
  const bool brief = steps <= (network.weights() >= 2 * kUncachedWeights ? kUnstoredSteps : 1);
  const bool unstored = brief && chains <= most_chains &&
                        network.weights() >= (rows <= kFewRows ? kSomeWeights : kManyWeights);
  // A layer of one tile is divided by rows in any case. Over many sweeps, its neighbours' tiles had
  // better stay with those rows.
  const bool thinly = ((thin && (brief || tiles > 1)) || uneven) && sweep >= kLongSweep * threads;
  // Rows that are summed in place wait for the weights, of which each thread had better read a
  // share.
  const bool fetching =
      in_place && tiles >= threads && (relays || network.weights() >= 2 * kManyWeights);
  const bool tiles_pay = chains < threads || unstored || thinly || fetching ||
                         sweep >= kPollInterval ||
                         (tiles >= 4 * threads && sweep >= kVeryLongSweep * threads);
  const bool by_rows =
      runtime.split == Split::kAutomatic ? !tiles_pay : runtime.split == Split::kRows;
  // Where the tiles do not divide evenly, each thread's share of many rows makes a block.
  const bool ragged = 16 * divide_up(tiles, threads) * threads > 17 * tiles && !unstored &&
                      rows >= kBlockRows / 2 * threads;
  const bool alone = by_rows && runtime.split == Split::kAutomatic &&
                     network.row_cost() * rows * steps < kShortCall;
  const int64_t blocks =
      alone ? 1 : std::min(chains, by_rows || ragged ? threads : divide_up(threads, tiles));
  const int64_t teams = divide_up(chains, blocks * most_chains);
  return {by_rows, !brief || teams * blocks > 1, blocks, divide_up(chains, teams * blocks)};
}

// Some blocks that advance together, each phase spread over the threads of `runtime`.
class Team {
 public:
  Team(const Network& network, const Runtime& runtime, Block* blocks, int64_t count)
      : network_(network),
        layers_(network.problem.layers),
        n_layers_(network.problem.n_layers),
        runtime_(runtime),
        blocks_(blocks),
        count_(count) {}

  // Runs work(block, group) over a layer, at `cost` for each unit of a row.
  template <class Work>
  void each_group(int layer, double cost, const Work& work) const {
    const int64_t tasks = groups_of(layers_[layer]) * count_;
    runtime_.each(tasks, cost * tiles_of(layers_[layer]) * count_ * kTile * blocks_->rows(),
                  [&](int64_t i) { work(blocks_[i % count_], i / count_); });
  }

  // Runs `step` over every `stride`-th layer from `first`, and returns false if it failed on any
  // group.
  bool update(int first, int stride, bool (Block::*step)(int, int64_t, const Sweep&),
              const Sweep& sweep) const {
    std::atomic<bool> good{true};
    for (int layer = first; layer < n_layers_; layer += stride) {
      if (network_.nodes[layer].relay >= 0) {
        if (!relay(layer, sweep, true)) good = false;
        continue;
      }
      double cost = network_.task == Task::kMeanField ? kReadCost : kDrawCost;
      for (const int edge : network_.nodes[layer].incoming) {
        const int source = network_.edges[edge].source;
        if (network_.nodes[source].in_place) continue;
        cost += layers_[source].units *
                (1 + (network_.packed ? kFetchCost : kReadCost) / blocks_->rows());
      }
      each_group(layer, cost, [&](Block& block, int64_t group) {
        if (!(block.*step)(layer, group, sweep)) good = false;
      });
    }
    return good;
  }

  void each_block(void (Block::*step)(const Sweep&), const Sweep& sweep) const {
    runtime_.each(count_, kDrawCost * blocks_->rows() * count_,
                  [&](int64_t b) { (blocks_[b].*step)(sweep); });
  }

  void load(float beta) const {
    for (int layer = 0; layer < n_layers_; ++layer) {
      if (network_.nodes[layer].given == Form::kUnused) continue;
      each_group(layer, kReadCost,
                 [&](Block& block, int64_t group) { block.load(layer, group, beta); });
    }
  }

  // Readies those layers to be summed over.
  void prepare(int first, int stride, const Sweep& sweep) const {
    for (int layer = first; layer < n_layers_; layer += stride) {
      if (network_.nodes[layer].in_place) {
        sum_in_place(layer, sweep);
        continue;
      }
      bool wanted = false;
      for (int64_t b = 0; b < count_; ++b) wanted |= blocks_[b].choose_lists(layer, sweep);
      if (!wanted) continue;
      const int64_t rows = blocks_->rows(), tasks = divide_up(rows, kListedRows);
      const double cost = kReadCost * layers_[layer].units * rows * count_;
      runtime_.each(tasks * count_, cost, [&](int64_t i) {
        blocks_[i / tasks].list(layer, sweep, i % tasks * kListedRows, kListedRows);
      });
    }
  }

 private:
  // Each thread takes one long part of the layer's tiles, so that few sums pass between cores.
  bool relay(int layer, const Sweep& sweep, bool updates) const {
    const int64_t tiles = tiles_of(layers_[layer]), threads = runtime_.workers();
    int64_t parts = 1;
    while (2 * parts <= tiles && parts * count_ % threads && parts < 4 * threads) parts *= 2;
    const double cost = double(layers_[layer].units) * layers_[layer + 1].units * (1 + updates) *
                        (blocks_->rows() + kFetchCost) * count_;
    std::atomic<bool> good{true};
    runtime_.each(parts * count_, cost, [&](int64_t i) {
      if (!blocks_[i % count_].relay(layer, {tiles, i / count_, parts}, sweep, updates))
        good = false;
    });
    if (!good || (updates && sweep.last && layer % 2 == 0)) return good;
    for (int64_t b = 0; b < count_; ++b) blocks_[b].join_shares(layer, {tiles}, parts);
    return true;
  }

  // Each thread takes one long span of the target's tiles.
  void sum_in_place(int source, const Sweep& sweep) const {
    // The caller's state has had no update that would relay it.
    if (network_.nodes[source].relay >= 0 && source % 2 == 0 && sweep.index == 0)
      relay(source, sweep, false);
    for (size_t e = 0; e < network_.edges.size(); ++e) {
      const Edge& edge = network_.edges[e];
      if (edge.source != source || network_.is_relayed(edge)) continue;
      const int64_t first = network_.nodes[edge.target].settled / kTile;
      const int64_t tiles = tiles_of(layers_[edge.target]) - first;
      const int64_t spans = std::min(tiles, divide_up(runtime_.workers(), count_));
      const double cost =
          double(layers_[source].units) * tiles * kTile * (blocks_->rows() + kFetchCost) * count_;
      runtime_.each(spans * count_, cost, [&](int64_t i) {
        const int64_t span = i / count_;
        blocks_[i % count_].sum_in_place(e, first + span * tiles / spans,
                                         first + (span + 1) * tiles / spans, sweep);
      });
    }
  }

  const Network& network_;
  const Layer* layers_;
  int n_layers_;
  const Runtime& runtime_;
  Block* blocks_;
  int64_t count_;
};

// Takes every block through advance(team, step), which is false if it failed, for each step. Then
// calls finish(block). Returns false if the network must be packed first.
template <class Advance, class Finish>
bool attempt(const Network& network, const Plan& plan, int64_t steps, const Advance& advance,
             const Finish& finish) {
  const Runtime& runtime = network.runtime;
  const Runtime serial;
  std::vector<Block> blocks;
  blocks.reserve(plan.blocks);
  for (int64_t b = 0; b < plan.blocks; ++b) blocks.emplace_back(network, plan.chains);
  const double block_cost = network.row_cost() * plan.chains * network.rungs();
  const int64_t stretch = 1 + int64_t(kPollInterval / block_cost);

  for (int64_t chain = 0; chain < network.chains();) {
    int64_t count = 0;
    for (; count < plan.blocks && chain < network.chains(); chain += plan.chains) {
      blocks[count++].assign(chain, std::min(plan.chains, network.chains() - chain));
    }
    for (int64_t first = 0, end; first < steps; first = end) {
      end = first + std::min(stretch, steps - first);
      std::atomic<bool> failed{false};
      const auto advance_team = [&](const Team& team) {
        for (int64_t step = first; step < end && !failed; ++step) {
          if (!advance(team, step)) failed = true;
        }
      };
      if (plan.by_rows) {
        runtime.each(count, block_cost * count * (end - first),
                     [&](int64_t b) { advance_team(Team(network, serial, &blocks[b], 1)); });
      } else {
        advance_team(Team(network, runtime, blocks.data(), count));
      }
      if (network.must_pack) return false;
      if (failed) throw BadValue("a field or a draw is NaN, or has overflowed");
      runtime.poll();
    }
    for (int64_t b = 0; b < count; ++b) finish(blocks[b]);
  }
  return true;
}

template <class Advance, class Finish>
void run(Network&& network, int64_t steps, const Advance& advance, const Finish& finish) {
  const Plan plan = plan_for(network, steps);
  if (plan.stores_panels) network.pack();
  while (!attempt(network, plan, steps, advance, finish)) network.pack();
}

template <class Total>
void write_totals(Block& block, Total* totals) {
  std::copy_n(block.totals(), block.rows(), totals + block.first_chain());
}

// Runs the sweeps of kGibbs, kMeanField, or with `betas` of kAnneal.
void sweep_layers(const Problem& problem, Task task, Key key, int64_t steps, const float* betas,
                  double* log_weights, const Runtime& runtime) {
  if (problem.rows == 0) return;
  const auto update = task == Task::kMeanField ? &Block::relax : &Block::draw;
  const auto advance = [&](const Team& team, int64_t step) {
    const Sweep sweep = {step, step + 1 == steps, key, betas ? betas[step] : 1.0f,
                         betas ? betas[step + 1] : 1.0f};
    if (step == 0) team.load(sweep.beta_before);
    for (const int parity : {1, 0}) {
      team.prepare(1 - parity, 2, sweep);
      if (!team.update(parity, 2, update, sweep)) return false;
    }
    return true;
  };
  run(Network(problem, task, steps, runtime), steps, advance, [&](Block& block) {
    if (betas) write_totals(block, log_weights);
  });
}

void score(const Problem& problem, Task task, float* energies, const Runtime& runtime) {
  if (problem.rows == 0 || score_narrow(problem, task == Task::kFreeEnergy, energies, runtime))
    return;
  const auto advance = [](const Team& team, int64_t) {
    team.load(1.0f);
    team.prepare(0, 1, Sweep{});
    return team.update(0, 1, &Block::score, Sweep{});
  };
  run(Network(problem, task, 1, runtime), 1, advance,
      [&](Block& block) { write_totals(block, energies); });
}

}  // namespace

void gibbs(const Problem& problem, Key key, int64_t steps, const Runtime& runtime) {
  sweep_layers(problem, Task::kGibbs, key, steps, nullptr, nullptr, runtime);
}

void anneal(const Problem& problem, Key key, int64_t steps, const float* betas, double* log_weights,
            const Runtime& runtime) {
  if (!std::all_of(betas, betas + steps + 1, [](float beta) { return beta >= 0 && beta <= 1; })) {
    throw BadValue("a beta is out of range");
  }
  sweep_layers(problem, Task::kAnneal, key, steps, betas, log_weights, runtime);
}

void tempered_gibbs(const Problem& problem, Key key, int64_t steps, const Ladder& ladder,
                    const Runtime& runtime) {
  check_ladder(ladder);
  if (problem.rows == 0) return;
  const auto advance = [&](const Team& team, int64_t step) {
    const Sweep sweep = {step, step + 1 == steps, key};
    if (step == 0) team.load(1.0f);
    team.each_block(&Block::pair, sweep);
    team.prepare(0, 2, sweep);
    if (!team.update(1, 2, &Block::draw, sweep)) return false;
    team.prepare(1, 2, sweep);
    if (!team.update(0, 2, &Block::weigh, sweep)) return false;
    team.each_block(&Block::swap, sweep);
    return team.update(0, 2, &Block::draw, sweep);
  };
  run(Network(problem, Task::kTemper, steps, runtime, &ladder), steps, advance, [](Block&) {});
}

void mean_field(const Problem& problem, int64_t steps, const Runtime& runtime) {
  sweep_layers(problem, Task::kMeanField, {}, steps, nullptr, nullptr, runtime);
}

void energy(const Problem& problem, float* energies, const Runtime& runtime) {
  score(problem, Task::kEnergy, energies, runtime);
}

void free_energy(const Problem& problem, float* energies, const Runtime& runtime) {
  score(problem, Task::kFreeEnergy, energies, runtime);
}

}  // namespace fastrbm::cpu
