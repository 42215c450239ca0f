// The working state of a block of chains, and the steps that advance it one group at a time.
// Calls for different groups of a layer, or different rows of `list`, may run concurrently.
#pragma once

#include <vector>

#include "cpu/network.h"

namespace fastrbm::cpu {

// One sweep of a call. Energies are a single sweep that draws nothing.
struct Sweep {
  int64_t index = 0;
  bool last = true;
  Key key = {};
  float beta_before = 1, beta_after = 1;
};

// One of `count` parts of some tiles, where `count` is a power of two. A sum over a part is that of
// its halves, so the order of additions is the same however many parts the threads take.
struct Part {
  int64_t tiles, index = 0, count = 1;

  int64_t first() const { return tiles * index / count; }
  int64_t end() const { return tiles * (index + 1) / count; }
  Part half(int which) const { return {tiles, 2 * index + which, 2 * count}; }
};

class Block {
 public:
  Block(const Network& network, int64_t most_chains);

  // Takes on new chains, with all their rungs.
  void assign(int64_t first_chain, int64_t chains);
  int64_t first_chain() const { return first_chain_; }
  int64_t rows() const { return rows_; }

  // Packs the caller's state into the layer's given form.
  void load(int layer, int64_t group, float beta);

  // Decides how the layer's neighbours will sum over it. If true, `list` must then cover the rows.
  bool choose_lists(int layer, const Sweep& sweep);
  // Lists up to `count` of the rows that want it, from the `first` of them on.
  void list(int layer, const Sweep& sweep, int64_t first, int64_t count);

  // Forms an edge's sums for these tiles of its target, ahead of the steps below, if its source is
  // in place.
  void sum_in_place(int edge, int64_t first_tile, int64_t end_tile, const Sweep& sweep);

  // For a layer that relays: forms these tiles' share of the sums into the layer above, and if it
  // `updates`, does `relax` each first. `join_shares` then adds up the `parts` that make a whole.
  bool relay(int layer, Part part, const Sweep& sweep, bool updates);
  void join_shares(int layer, Part whole, int64_t parts);

  // False if the group had no distribution to be drawn from, or the network must be packed first.
  bool draw(int layer, int64_t group, const Sweep& sweep);
  bool relax(int layer, int64_t group, const Sweep& sweep);
  bool score(int layer, int64_t group, const Sweep& sweep);

  // A round of tempering is `pair`, the odd layers' `draw`, the even ones' `weigh`, `swap`, and
  // the even ones' `draw`, which reuses the sums of `weigh`.
  void pair(const Sweep& sweep);
  bool weigh(int layer, int64_t group, const Sweep& sweep);
  void swap(const Sweep& sweep);

  // Each row's energy or change in log-weight, added up in an order that is fixed.
  const double* totals();

 private:
  struct State {
    Buffer<uint64_t> bits[2];  // by turns, so that the previous state is still there
    Buffer<float> values;
    Buffer<Changes> changes;
    Buffer<uint32_t> indices;
    Buffer<double> totals;  // [tile][row]
    Buffer<int32_t> order;  // the rows: those that are summed by lists, then those by tables
    Buffer<float> scratch;  // for each group of sites
    int64_t listed = 0;
  };

  // What an edge carries: [target tile][row][64]. A source that relays has such sums for each of
  // its own tiles, and their total ends up in the first.
  struct Link {
    Buffer<uint32_t> sums;       // absent if the whole source is settled
    Buffer<float> settled_sums;  // over the source's settled units
  };

  Form form(int layer, int64_t sweep) const;
  Source source(int layer, int64_t sweep) const;
  Lists lists(int layer) const;
  Sinks sinks(int layer, int64_t tile, int64_t sweep) const;
  void sum_values(int edge, int64_t tile, int64_t sweep, float* sums);
  float* share(int layer, int64_t tile) const;
  bool sum_bits(int edge, int64_t tile, int64_t sweep);
  Inflow inflow(int edge, int64_t tile, int64_t sweep) const;
  bool sum_into(int layer, int64_t group, int64_t sweep, float* passing = nullptr,
                Inflow* inflows = nullptr);
  Draw job(int layer, int64_t group, const Sweep& sweep) const;
  Patch patch(int layer, int64_t tile) const;
  bool update_sites(int layer, const Draw& job, SiteTask task) const;
  bool draw_any(int layer, const Draw& job) const;
  void clear_totals();

  const Network& network_;
  const Kernels& kernels_;
  const Layer* layers_;
  std::vector<State> states_;
  std::vector<Link> links_;
  Buffer<double> totals_;
  Seating seating_;
  int64_t first_chain_ = 0, rows_ = 0;
};

}  // namespace fastrbm::cpu
