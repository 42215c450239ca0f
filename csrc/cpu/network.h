// What all the chains of a call share: the checked input, and the weights packed to suit it.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/runtime.h"
#include "cpu/swaps.h"

namespace fastrbm::cpu {

enum class Task { kGibbs, kAnneal, kTemper, kMeanField, kEnergy, kFreeEnergy };

// How a layer's state reaches its neighbours.
enum class Form { kUnused, kBits, kValues };

// The weights from one layer into a neighbour, as panels: [target tile][source unit][64].
// Where they are absent, each panel is packed as it is needed.
struct Edge {
  int source, target;
  Buffer<float> floats;
  Buffer<uint32_t> integers;
  Buffer<float> quantum;          // [target tile][64]
  Buffer<int32_t> origin;         // likewise, from spins
  int64_t panel_size = 0;         // of `integers`
  std::vector<CoarseGrid> grids;  // [target tile]; empty if all sums are exact
};

struct Node {
  Form given = Form::kUnused;  // of the caller's state
  Form drawn = Form::kUnused;  // of the states drawn during the call
  std::vector<int> incoming;   // indices of edges
  // Mean field only: the leading units, in whole groups or to the end, that every row clamps.
  int64_t settled = 0;

  // Whether its values meet the weights where those lie, and need no panels.
  bool in_place = false;
  // Mean field only: the edge to the layer above, if the layer relays, or else -1. Each of its
  // tiles then reads its own weights to that layer twice in a row, for its field and for what it
  // sends back, so that a sweep fetches them once.
  int relay = -1;
  // Mean field only: the leading tiles of a lone row that are updated in one call. One by one, they
  // would take longer to set up than to compute.
  int64_t joined = 0;

  bool uses(Form form) const { return given == form || drawn == form; }
};

class Network {
 public:
  // Throws BadValue. Forms depend on the input alone, never on the runtime.
  Network(const Problem& problem, Task task, int64_t steps, const Runtime& runtime,
          const Ladder* ladder = nullptr);

  const Problem& problem;
  const Task task;
  const Runtime& runtime;
  const Ladder* const ladder;  // for kTemper
  std::vector<Node> nodes;
  std::vector<Edge> edges;

  // Packs the weights for the whole call, which may turn a layer's bits into values.
  void pack();
  bool packed = false;

  // Set when a panel that was left until needed cannot be packed. The call must then `pack`, and
  // start again.
  mutable std::atomic<bool> must_pack{false};

  // The number of weights that a sweep reads.
  double weights() const;
  // The work of one row's pass through the network, in multiply-adds.
  double row_cost() const;

  // A chain has a row on each rung.
  int64_t rungs() const { return ladder ? ladder->rungs : 1; }
  int64_t chains() const { return problem.rows / rungs(); }

  bool sweeping() const { return task != Task::kEnergy && task != Task::kFreeEnergy; }
  // Whether rows add up energies or log-weights.
  bool has_totals() const { return task != Task::kGibbs && task != Task::kMeanField; }

  // Whether an edge, either way, is summed as the tiles of its lower layer are updated.
  bool is_relayed(const Edge& edge) const {
    return nodes[std::min(edge.source, edge.target)].relay >= 0;
  }

  Strip strip(const Edge& edge, int64_t tile) const;
  // From the source's first unit that is not settled; null if the edge has no panels.
  const float* float_panel(const Edge& edge, int64_t tile) const;
  // Null if the tile's sums are exact.
  const CoarseGrid* grid(const Edge& edge, int64_t tile) const {
    return edge.grids.empty() || !edge.grids[tile].in_use ? nullptr : &edge.grids[tile];
  }

 private:
  unsigned survey(int layer);
  void pack_from(int source);
  bool pack_bits(Edge& edge);
  bool takes_coarse_sums(const Edge& edge) const;
  bool can_relay(const Edge& edge) const;
  bool can_join(int layer) const;

  const int64_t steps_;
};

}  // namespace fastrbm::cpu
