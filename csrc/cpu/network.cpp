#include "cpu/network.h"

#include <cmath>
#include <string>

namespace fastrbm::cpu {
namespace {

// The rows of one patch. The hardware prefetches along only a few long ones.
constexpr int64_t kSurveyRows = 64, kLongRows = 16, kLongRowTiles = 8;

// Smaller panels are packed in a few microseconds, which more rows times steps than this repay.
constexpr double kSmallPanels = 1 << 13, kSmallSweeps = 4;
// An energy reads the weights one way only, where no short dot products arise.
constexpr double kSmallScores = 48;

// Coarse sums repay their packing from this many source units, and rows times steps.
constexpr int64_t kCoarseUnits = 96;
constexpr double kCoarseSweeps = 128;

// The most rows for which reading in place is faster. For bits, the most rows, steps, and rows
// times steps.
struct Few {
  double real_rows, rows, steps, sweeps;
};
constexpr Few kCached = {24, 16, 32, 64}, kUncached = {40, 40, 32, 160};
// From this many real rows a packed product is the faster, and more rows times steps repay it.
constexpr double kBusyRows = 10, kRealSweeps = 128;

// Relaying pays for so few rows, which wait for the weights, between layers of so many units.
constexpr int64_t kRelayedRows = 8, kRelayedUnits = 4 * kTile;

// Whether a layer's sums are best formed with no packing, which a few steps repay. A sweep
// sums into the layers that are not `held`.
bool stays_in_place(const Problem& problem, int source, bool real, int64_t steps, bool sweeping,
                    const std::vector<bool>& held) {
  double weights = 0, panels = 0;
  for (int l = std::max(source - 1, 0); l <= source && l + 1 < problem.n_layers; ++l) {
    if (held[l < source ? l : l + 1]) continue;
    if (problem.weights[l].lower_stride != 1 && problem.weights[l].upper_stride != 1) return false;
    // Indices pick whole rows of weights, which must then be consecutive.
    const int64_t along =
        l < source ? problem.weights[l].lower_stride : problem.weights[l].upper_stride;
    if (problem.layers[source].kind == Kind::kCategorical && along != 1) return false;
    // Short dot products spend most of their time adding up their lanes.
    if (real && along != 1 && problem.layers[source].units <= kTile / 2 &&
        double(steps) * problem.rows > kSmallSweeps)
      return false;
    weights += double(problem.layers[l].units) * problem.layers[l + 1].units;
    const Layer& target = problem.layers[l < source ? l : l + 1];
    panels += double(problem.layers[source].units) * tiles_of(target) * kTile;
  }
  const double sweeps = double(steps) * problem.rows;
  if (panels < kSmallPanels) return sweeps <= (sweeping ? kSmallSweeps : kSmallScores);
  const Few few = weights < kUncachedWeights ? kCached : kUncached;
  // The panels into a narrow layer are mostly padding, and take that many more rows to repay.
  const double waste = std::min(std::floor(panels / weights), 4.0), rows = problem.rows / waste;
  if (real) return rows <= few.real_rows && (rows < kBusyRows || sweeps / waste <= kRealSweeps);
  if (steps == 1) return rows <= few.real_rows;
  return rows <= few.rows && steps <= few.steps && sweeps / waste <= few.sweeps;
}

}  // namespace

Network::Network(const Problem& problem, Task task, int64_t steps, const Runtime& runtime,
                 const Ladder* ladder)
    : problem(problem),
      task(task),
      runtime(runtime),
      ladder(ladder),
      nodes(problem.n_layers),
      steps_(steps) {
  std::vector<unsigned> findings(problem.n_layers);
  std::vector<bool> held(problem.n_layers);
  for (int l = 0; l < problem.n_layers; ++l) {
    findings[l] = survey(l);
    held[l] = !has_totals() && !(findings[l] & kFree);
  }
  edges.reserve(2 * problem.n_layers);

  for (int target = 0; target < problem.n_layers; ++target) {
    if (held[target]) continue;
    for (const int source : {target - 1, target + 1}) {
      // An energy counts each coupling once, from below.
      if (source < 0 || source == problem.n_layers || (source > target && !sweeping())) continue;
      nodes[target].incoming.push_back(int(edges.size()));
      const int64_t padded = tiles_of(problem.layers[target]) * kTile;
      const bool spins = problem.layers[source].kind == Kind::kSpin;
      edges.push_back({source,
                       target,
                       {},
                       {},
                       Buffer<float>(padded),
                       spins ? Buffer<int32_t>(padded) : Buffer<int32_t>(),
                       0,
                       {}});

      // A scale that varies by row and by unit fits neither before the sum nor after it.
      const Layer& layer = problem.layers[source];
      const bool real = task == Task::kMeanField || layer.is_real() ||
                        (layer.scale.n_axes && layer.scale.unit_stride);
      const bool in_place = nodes[source].in_place =
          stays_in_place(problem, source, real, steps, sweeping(), held);
      const auto form = [&](unsigned fractional) {
        return real || in_place || (findings[source] & fractional) ? Form::kValues : Form::kBits;
      };
      const bool odd = source % 2;
      if (!sweeping() || !odd) nodes[source].given = form(kFractional);
      if (sweeping() && (odd || steps > 1)) nodes[source].drawn = form(kFractionalHeld);
    }
  }
  for (size_t e = 0; e < edges.size(); ++e) {
    if (can_relay(edges[e])) nodes[edges[e].source].relay = int(e);
  }
  for (int l = 0; l < problem.n_layers; ++l)
    nodes[l].joined = can_join(l) ? problem.layers[l].units / kTile : 0;
}

bool Network::can_join(int index) const {
  const Layer& layer = problem.layers[index];
  const auto is_summed_ahead = [&](int e) {
    return nodes[edges[e].source].in_place && !is_relayed(edges[e]);
  };
  const std::vector<int>& incoming = nodes[index].incoming;
  return task == Task::kMeanField && problem.rows == 1 && layer.kind == Kind::kBernoulli &&
         layer.is_uniform() && !layer.scale.data && layer.parameters[0].unit_stride == 1 &&
         std::all_of(incoming.begin(), incoming.end(), is_summed_ahead);
}

bool Network::can_relay(const Edge& edge) const {
  if (task != Task::kMeanField || problem.rows > kRelayedRows || edge.source > edge.target)
    return false;
  for (const int l : {edge.source, edge.target}) {
    const Layer& layer = problem.layers[l];
    if (!nodes[l].in_place || nodes[l].settled || layer.kind == Kind::kCategorical ||
        layer.units < kRelayedUnits)
      return false;
  }
  return problem.weights[edge.source].upper_stride == 1;
}

void Network::pack() {
  for (int l = 0; l < problem.n_layers; ++l) pack_from(l);
  packed = true;
  must_pack = false;
}

double Network::weights() const {
  double count = 0;
  for (const Edge& edge : edges) {
    count +=
        double(problem.layers[edge.source].units) * tiles_of(problem.layers[edge.target]) * kTile;
  }
  return count;
}

double Network::row_cost() const {
  double cost = weights();
  for (int l = 0; l < problem.n_layers; ++l)
    cost += kDrawCost * tiles_of(problem.layers[l]) * kTile;
  return cost;
}

unsigned Network::survey(int index) {
  const Layer& layer = problem.layers[index];
  // A sweep starts by drawing the odd layers, so their free units are never read.
  const bool held_only = index % 2 && task != Task::kEnergy;
  const int64_t tiles = layer.has_indices() ? groups_of(layer) : tiles_of(layer);
  std::atomic<unsigned> found{0};
  std::vector<std::atomic<bool>> free_tiles(task == Task::kMeanField ? tiles : 0);
  const double cost =
      kReadCost * problem.rows * (layer.has_indices() ? layer.sites() : layer.units);
  const int64_t rows = tiles < kLongRowTiles ? kSurveyRows : kLongRows;
  runtime.each(divide_up(problem.rows, rows) * tiles, cost, [&](int64_t i) {
    const int64_t first = i / tiles * rows;
    const Patch patch = {&layer, i % tiles, first, std::min(rows, problem.rows - first)};
    const unsigned findings = runtime.kernels->survey(patch, held_only);
    if (findings & ~found.load(std::memory_order_relaxed)) found |= findings;
    if (task == Task::kMeanField && findings & kFree) {
      free_tiles[patch.tile].store(true, std::memory_order_relaxed);
    }
  });
  const auto first_free = std::find(free_tiles.begin(), free_tiles.end(), true);
  const int64_t held = first_free - free_tiles.begin();
  nodes[index].settled = held == tiles ? layer.units : (held - held % layer.categories) * kTile;
  // An energy is defined for any values.
  if (found & (kBadVariance | kBadIndex | (sweeping() ? kBadState : 0u))) {
    throw BadValue("layers[" + std::to_string(index) + "] has a variance or state out of range");
  }
  runtime.poll();
  return found;
}

Strip Network::strip(const Edge& edge, int64_t tile) const {
  const Weight& weight = problem.weights[std::min(edge.source, edge.target)];
  const bool upward = edge.source < edge.target;
  return {&problem.layers[edge.source],
          &problem.layers[edge.target],
          tile,
          weight.data,
          upward ? weight.lower_stride : weight.upper_stride,
          upward ? weight.upper_stride : weight.lower_stride,
          edge.origin.at(tile * kTile)};
}

// Only a draw can tell whether a coarse sum suffices. An even layer's also give its log-weights.
bool Network::takes_coarse_sums(const Edge& edge) const {
  const Layer &source = problem.layers[edge.source], &target = problem.layers[edge.target];
  const bool only_drawn = task == Task::kGibbs || (sweeping() && edge.target % 2);
  const bool pays = source.units >= kCoarseUnits && double(steps_) * problem.rows >= kCoarseSweeps;
  return (runtime.grid == Grid::kAutomatic ? pays : runtime.grid == Grid::kCoarse) && only_drawn &&
         source.kind == Kind::kBernoulli && !source.scale.n_axes &&
         (target.kind == Kind::kBernoulli || target.kind == Kind::kSpin) && target.is_uniform() &&
         nodes[edge.target].incoming.size() == 1;
}

// False if a grid of integers would lose precision.
bool Network::pack_bits(Edge& edge) {
  const Layer& source = problem.layers[edge.source];
  const int64_t tiles = tiles_of(problem.layers[edge.target]);
  const bool splits = takes_coarse_sums(edge);
  const int64_t size = edge.panel_size = (splits ? tiles_of(source) * kTile : source.units) * kTile;
  edge.integers = Buffer<uint32_t>(tiles * size);
  edge.grids.resize(splits ? tiles : 0);
  std::atomic<bool> precise{true};
  runtime.each(tiles, kReadCost * tiles * size, [&](int64_t tile) {
    const Strip own = strip(edge, tile);
    uint32_t* panel = edge.integers.at(tile * size);
    float* quantum = edge.quantum.at(tile * kTile);
    if (!runtime.kernels->pack_integers(own, problem.rows, panel, quantum)) {
      precise = false;
    } else if (splits) {
      const Buffer<uint32_t> scratch(size / 2, std::nothrow);
      if (!scratch.at(0)) return;
      runtime.kernels->coarsen(own, quantum, runtime.grid == Grid::kCoarse, panel, scratch.at(0),
                               edge.grids[tile]);
    }
  });
  runtime.poll();
  return precise;
}

void Network::pack_from(int source) {
  Node& node = nodes[source];
  bool imprecise = false;
  for (Edge& edge : edges) {
    if (edge.source == source && node.uses(Form::kBits) && !pack_bits(edge)) imprecise = true;
  }
  for (Form* form : {&node.given, &node.drawn}) {
    if (imprecise && *form == Form::kBits) *form = Form::kValues;
  }
  // Settled units are summed over once, and nothing is summed into them: neither needs a panel.
  const int64_t inputs = problem.layers[source].units - node.settled;
  for (Edge& edge : edges) {
    if (edge.source != source || !node.uses(Form::kValues) || node.in_place || inputs == 0)
      continue;
    const int64_t skipped = nodes[edge.target].settled / kTile;
    const int64_t tiles = tiles_of(problem.layers[edge.target]) - skipped;
    if (imprecise) edge.integers = {};
    edge.floats = Buffer<float>(tiles * inputs * kTile);
    runtime.each(tiles, kReadCost * tiles * inputs * kTile, [&](int64_t i) {
      runtime.kernels->pack_floats(strip(edge, skipped + i), node.settled, inputs,
                                   edge.floats.at(i * inputs * kTile));
    });
    runtime.poll();
  }
}

const float* Network::float_panel(const Edge& edge, int64_t tile) const {
  const int64_t inputs = problem.layers[edge.source].units - nodes[edge.source].settled;
  return edge.floats.at((tile - nodes[edge.target].settled / kTile) * inputs * kTile);
}

}  // namespace fastrbm::cpu
