#include "cpu/block.h"

#include <numeric>

namespace fastrbm::cpu {
namespace {

// What tables cost for each source unit, where adding one listed panel row costs 1: a part for
// each chain, and a part for building them.
constexpr double kLookUpCost = 0.17, kTabulateCost = 4.0;

// Density is judged from about this many rows. The choice changes the speed, never the sums.
constexpr int64_t kSampledRows = 16;

// Using both ways at once takes a count of every row, so it must promise a clear gain.
constexpr double kMixedGain = 0.95;

// Mean field reads a tile's sums just once. Those of so few rows go by the stack, and stay in L1.
constexpr int64_t kPassingRows = 64;

}  // namespace

Block::Block(const Network& network, int64_t most_chains)
    : network_(network),
      kernels_(*network.runtime.kernels),
      layers_(network.problem.layers),
      states_(network.nodes.size()) {
  const int64_t capacity = most_chains * network.rungs();
  for (size_t l = 0; l < states_.size(); ++l) {
    State& state = states_[l];
    const int64_t patch_rows = tiles_of(layers_[l]) * capacity;
    if (network.nodes[l].uses(Form::kBits)) {
      for (Buffer<uint64_t>& bits : state.bits) bits = Buffer<uint64_t>(patch_rows);
      state.order = Buffer<int32_t>(capacity);
      state.changes = Buffer<Changes>(capacity);
      state.indices = Buffer<uint32_t>(capacity * (layers_[l].units + kListSlack));
    }
    if (network.nodes[l].uses(Form::kValues)) state.values = Buffer<float>(patch_rows * kTile);
    if (network.has_totals()) state.totals = Buffer<double>(patch_rows);
    if (layers_[l].kind == Kind::kCategorical) {
      state.scratch = Buffer<float>(groups_of(layers_[l]) * site_scratch(layers_[l].categories));
    }
  }
  links_.reserve(network.edges.size());
  for (const Edge& edge : network.edges) {
    const int64_t count = tiles_of(layers_[edge.target]) * capacity * kTile;
    const int64_t settled = network.nodes[edge.source].settled;
    Link& link = links_.emplace_back();
    const bool shared = edge.source < edge.target && network.is_relayed(edge);
    const int64_t shares = shared ? tiles_of(layers_[edge.source]) : 1;
    if (settled < layers_[edge.source].units) link.sums = Buffer<uint32_t>(shares * count);
    if (settled > 0) link.settled_sums = Buffer<float>(count);
  }
  if (network.has_totals()) totals_ = Buffer<double>(capacity);
  if (network.ladder) seating_ = Seating(*network.ladder, network.chains(), capacity);
}

void Block::assign(int64_t first_chain, int64_t chains) {
  first_chain_ = first_chain;
  rows_ = chains * network_.rungs();
  if (network_.ladder) seating_.assign(first_chain, chains);
  if (network_.has_totals()) clear_totals();
}

void Block::clear_totals() {
  for (size_t l = 0; l < states_.size(); ++l) {
    std::fill_n(states_[l].totals.at(0), tiles_of(layers_[l]) * rows_, 0.0);
  }
}

// Seats count their rows from the start of the call.
Patch Block::patch(int layer, int64_t tile) const {
  return {&layers_[layer], tile, network_.ladder ? 0 : first_chain_, rows_};
}

// The form in which the layer's neighbours read it during a sweep.
Form Block::form(int layer, int64_t sweep) const {
  const Node& node = network_.nodes[layer];
  return sweep == 0 && node.given != Form::kUnused ? node.given : node.drawn;
}

Source Block::source(int layer, int64_t sweep) const {
  const State& state = states_[layer];
  const bool continues = sweep > 0 && form(layer, sweep - 1) == Form::kBits;
  return {layers_[layer].units, rows_, state.bits[sweep % 2].at(0),
          continues ? state.bits[(sweep - 1) % 2].at(0) : nullptr, state.values.at(0)};
}

Lists Block::lists(int layer) const {
  const State& state = states_[layer];
  return {state.changes.at(0), state.indices.at(0), layers_[layer].units + kListSlack};
}

// Where to put the state that the neighbours will read during `sweep`.
Sinks Block::sinks(int layer, int64_t tile, int64_t sweep) const {
  const State& state = states_[layer];
  const Form wanted = form(layer, sweep);
  return {wanted == Form::kBits ? state.bits[sweep % 2].at(tile * rows_) : nullptr,
          wanted == Form::kValues ? state.values.at(tile * rows_ * kTile) : nullptr, false, rows_};
}

void Block::load(int layer, int64_t group, float beta) {
  const Layer& own = layers_[layer];
  const int64_t chains = rows_ / network_.rungs(), first = group * own.categories;
  const int64_t end =
      own.has_indices() ? first + 1 : std::min(first + own.categories, tiles_of(own));
  for (int64_t tile = first; tile < end; ++tile) {
    Sinks to = sinks(layer, tile, 0);
    for (int64_t rung = 0; rung < network_.rungs(); ++rung) {
      kernels_.load(
          {&own, own.has_indices() ? group : tile, rung * network_.chains() + first_chain_, chains},
          to, network_.ladder ? network_.ladder->betas[rung] : beta);
      if (to.bits) to.bits += chains;
      if (to.values) to.values += chains * kTile;
    }
  }
}

bool Block::choose_lists(int layer, const Sweep& sweep) {
  State& state = states_[layer];
  state.listed = 0;
  if (form(layer, sweep.index) != Form::kBits) return false;
  int32_t* order = state.order.at(0);
  std::iota(order, order + rows_, 0);
  const Method method = network_.runtime.method;
  if (method == Method::kLists) state.listed = rows_;
  if (method != Method::kAutomatic) return state.listed > 0;

  const Source from = source(layer, sweep.index);
  const double look_up = from.units * kLookUpCost, tabulate = from.units * kTabulateCost / rows_;
  const int64_t stride = divide_up(rows_, kSampledRows), samples = divide_up(rows_, stride);
  double lists = 0, mixed = 0;
  for (int64_t row = 0; row < rows_; row += stride) {
    const double changes = kernels_.count_changes(from, row);
    lists += changes;
    mixed += std::min(changes, look_up);
  }
  lists /= samples, mixed /= samples;
  if (mixed + tabulate < kMixedGain * std::min(lists, look_up + tabulate)) {
    // Rows differ widely, as do those of hot and cold rungs: each takes the cheaper way.
    for (int32_t row = 0, tabled = rows_; row < rows_; ++row) {
      order[kernels_.count_changes(from, row) < look_up ? state.listed++ : --tabled] = row;
    }
  } else if (lists < look_up + tabulate) {
    state.listed = rows_;
  }
  return state.listed > 0;
}

void Block::list(int layer, const Sweep& sweep, int64_t first, int64_t count) {
  const State& state = states_[layer];
  if (first >= state.listed) return;
  const Rows rows = {state.order.at(first), std::min(count, state.listed - first)};
  kernels_.list_changes(source(layer, sweep.index), rows, lists(layer));
}

void Block::sum_values(int index, int64_t tile, int64_t sweep, float* sums) {
  const Edge& edge = network_.edges[index];
  const Source from = source(edge.source, sweep);
  const Strip strip = network_.strip(edge, tile);
  const int64_t settled = network_.nodes[edge.source].settled, at = tile * rows_ * kTile;
  float* start = links_[index].settled_sums.at(at);
  if (settled && sweep == 0) {
    kernels_.sum_by_products(from, {strip, nullptr, 0, settled, nullptr}, start);
  }
  kernels_.sum_by_products(from,
                           {strip, network_.float_panel(edge, tile), settled, from.units, start,
                            network_.task != Task::kMeanField},
                           sums);
}

void Block::sum_in_place(int index, int64_t first_tile, int64_t end_tile, const Sweep& sweep) {
  const Edge& edge = network_.edges[index];
  const Source from = source(edge.source, sweep.index);
  const Strip strip = network_.strip(edge, first_tile);
  const int64_t settled = network_.nodes[edge.source].settled, at = first_tile * rows_ * kTile;
  // Where all of the source is drawn, the sums into it read every weight, unless sites gather them.
  const bool skips = !network_.nodes[edge.source].incoming.empty() && network_.sweeping() &&
                     !layers_[edge.source].clamp.data &&
                     layers_[edge.target].kind != Kind::kCategorical;
  float* start = links_[index].settled_sums.at(at);
  if (settled && sweep.index == 0) {
    kernels_.sum_in_place(from, {{strip, nullptr, 0, settled, nullptr}, end_tile, false}, start);
  }
  if (settled == from.units) return;
  kernels_.sum_in_place(from, {{strip, nullptr, settled, from.units, start}, end_tile, skips},
                        reinterpret_cast<float*>(links_[index].sums.at(at)));
}

float* Block::share(int layer, int64_t tile) const {
  const int64_t size = tiles_of(layers_[layer + 1]) * rows_ * kTile;
  return reinterpret_cast<float*>(links_[network_.nodes[layer].relay].sums.at(tile * size));
}

bool Block::relay(int layer, Part part, const Sweep& sweep, bool updates) {
  const Node& node = network_.nodes[layer];
  const int64_t tile = part.first(), tiles = tiles_of(layers_[layer + 1]);
  const bool sends = !updates || layer % 2 || !sweep.last;
  if (part.end() - tile > 1) {
    const bool good =
        relay(layer, part.half(0), sweep, updates) && relay(layer, part.half(1), sweep, updates);
    if (good && sends)
      kernels_.add_sums(share(layer, part.half(1).first()), tiles * rows_, share(layer, tile));
    return good;
  }
  if (updates) {
    sum_in_place(node.incoming.back(), tile, tile + 1, sweep);
    if (!relax(layer, tile, sweep)) return false;
  }
  if (!sends) return true;
  const Source from = source(layer, sweep.index);
  const Product own = {network_.strip(network_.edges[node.relay], 0), nullptr, tile * kTile,
                       tile * kTile + width_at(tile * kTile, from.units), nullptr};
  kernels_.sum_in_place(from, {own, tiles, false}, share(layer, tile));
  return true;
}

void Block::join_shares(int layer, Part part, int64_t parts) {
  if (part.count == parts) return;
  join_shares(layer, part.half(0), parts), join_shares(layer, part.half(1), parts);
  kernels_.add_sums(share(layer, part.half(1).first()), tiles_of(layers_[layer + 1]) * rows_,
                    share(layer, part.first()));
}

bool Block::sum_bits(int index, int64_t tile, int64_t sweep) {
  const Edge& edge = network_.edges[index];
  const Source from = source(edge.source, sweep);
  uint32_t* panel = edge.integers.at(tile * edge.panel_size);
  Buffer<uint32_t> own;
  if (!panel) {
    if (!network_.must_pack) own = Buffer<uint32_t>(from.units * kTile, std::nothrow);
    panel = own.at(0);
    if (!panel || !kernels_.pack_integers(network_.strip(edge, tile), network_.problem.rows, panel,
                                          edge.quantum.at(tile * kTile))) {
      network_.must_pack = true;
      return false;
    }
  }
  uint32_t* sums = links_[index].sums.at(tile * rows_ * kTile);
  const int width = int(std::min<int64_t>(kTile, layers_[edge.target].units - tile * kTile));
  if (width < kTile && !from.previous) std::fill_n(sums, rows_ * kTile, 0);
  const State& state = states_[edge.source];
  const Rows listed = {state.order.at(0), state.listed};
  const Rows tabled = {state.order.at(state.listed), rows_ - state.listed};
  const Panel weights = {panel, width, network_.grid(edge, tile) != nullptr};
  if (tabled.count > 0) kernels_.sum_by_tables(from, tabled, weights, sums);
  if (listed.count > 0) kernels_.sum_by_lists(from, listed, lists(edge.source), weights, sums);
  return true;
}

Inflow Block::inflow(int index, int64_t tile, int64_t sweep) const {
  const Edge& edge = network_.edges[index];
  const void* sums = links_[index].sums.at(tile * rows_ * kTile);
  if (!sums) sums = links_[index].settled_sums.at(tile * rows_ * kTile);
  if (form(edge.source, sweep) == Form::kValues) return {sums, nullptr, {}};
  const Operand<float>& scale = layers_[edge.source].scale;
  return {sums, edge.quantum.at(tile * kTile), scale.n_axes ? scale : Operand<float>{},
          edge.origin.at(tile * kTile)};
}

// False if the network must be packed first. Given `passing`, a single tile's float sums go there
// instead, and its `inflows` are pointed at them.
bool Block::sum_into(int layer, int64_t group, int64_t sweep, float* passing, Inflow* inflows) {
  const int64_t first = group * layers_[layer].categories;
  const int64_t end = std::min(first + layers_[layer].categories, tiles_of(layers_[layer]));
  const std::vector<int>& incoming = network_.nodes[layer].incoming;
  for (size_t i = 0; i < incoming.size(); ++i) {
    const int edge = incoming[i], from = network_.edges[edge].source;
    for (int64_t tile = first; tile < end && !network_.nodes[from].in_place; ++tile) {
      if (form(from, sweep) == Form::kValues) {
        float* sums = reinterpret_cast<float*>(links_[edge].sums.at(tile * rows_ * kTile));
        if (passing && sums) inflows[i].sums = sums = passing + i * kPassingRows * kTile;
        sum_values(edge, tile, sweep, sums);
      } else if (!sum_bits(edge, tile, sweep)) {
        return false;
      }
    }
  }
  return true;
}

bool Block::update_sites(int layer, const Draw& job, SiteTask task) const {
  const int64_t at = job.patch.tile * site_scratch(layers_[layer].categories);
  return kernels_.update_sites(job, task, states_[layer].scratch.at(at));
}

bool Block::draw_any(int layer, const Draw& job) const {
  return layers_[layer].kind == Kind::kCategorical ? update_sites(layer, job, SiteTask::kDraw)
                                                   : kernels_.draw(job);
}

Draw Block::job(int layer, int64_t group, const Sweep& sweep) const {
  const int64_t tile = group * layers_[layer].categories;
  // Clearing it all first would take as long as drawing a row.
  Draw job;
  job.patch = patch(layer, group);
  job.n_inflows = 0, job.weigh_only = false;
  for (const int index : network_.nodes[layer].incoming) {
    job.inflows[job.n_inflows++] = inflow(index, tile, sweep.index);
    const Edge& edge = network_.edges[index];
    const CoarseGrid* grid = network_.grid(edge, tile);
    if (!grid || form(edge.source, sweep.index) != Form::kBits) continue;
    const Source from = source(edge.source, sweep.index);
    job.coarse = {grid, edge.integers.at(tile * edge.panel_size), from.bits, from.units, rows_};
  }
  // The even layers are read in the next sweep, the odd ones in the second half of this.
  job.odd = layer % 2;
  job.sinks = job.odd || !sweep.last ? sinks(layer, tile, sweep.index + !job.odd) : Sinks{};
  job.sinks.output = sweep.last;
  job.key = key_at(sweep.key, sweep.index, layer);
  job.log_weights = states_[layer].totals.at(tile * rows_);
  job.beta_before = sweep.beta_before;
  job.beta_after = sweep.beta_after;
  job.seats = seating_.seats();
  return job;
}

bool Block::draw(int layer, int64_t group, const Sweep& sweep) {
  Draw draw = job(layer, group, sweep);
  if (network_.ladder && !draw.odd) {
    draw.log_weights = nullptr;
  } else if (!sum_into(layer, group, sweep.index)) {
    return false;
  }
  return draw_any(layer, draw);
}

bool Block::relax(int layer, int64_t group, const Sweep& sweep) {
  const Layer& own = layers_[layer];
  const Node& node = network_.nodes[layer];
  if (group < node.joined)
    return group > 0 || kernels_.relax_lone(job(layer, 0, sweep), node.joined);
  // These units need only be copied: to the output, and once for their neighbours to read.
  const bool settled = group * own.categories * kTile < node.settled;
  if (settled && !sweep.last && !(layer % 2 && sweep.index == 0)) return true;
  Draw update = job(layer, group, sweep);
  alignas(64) float passing[2 * kPassingRows * kTile];
  const bool passes = own.kind != Kind::kCategorical && rows_ <= kPassingRows;
  if (settled) {
    update.n_inflows = 0;
  } else if (!sum_into(layer, group, sweep.index, passes ? passing : nullptr, update.inflows)) {
    return false;
  }
  return own.kind == Kind::kCategorical ? update_sites(layer, update, SiteTask::kRelax)
                                        : kernels_.relax(update);
}

bool Block::score(int layer, int64_t group, const Sweep& sweep) {
  if (!sum_into(layer, group, 0)) return false;
  const Draw terms = job(layer, group, sweep);
  const bool summed_out = network_.task == Task::kFreeEnergy && layer > 0;
  if (layers_[layer].kind == Kind::kCategorical) {
    return update_sites(layer, terms, summed_out ? SiteTask::kFreeEnergy : SiteTask::kEnergy);
  }
  kernels_.score({terms.patch, layer > 0 ? terms.inflows : nullptr, summed_out, terms.log_weights});
  return true;
}

void Block::pair(const Sweep& sweep) {
  seating_.pair(sweep.index);
  clear_totals();
}

bool Block::weigh(int layer, int64_t group, const Sweep& sweep) {
  if (!sum_into(layer, group, sweep.index)) return false;
  Draw weighing = job(layer, group, sweep);
  weighing.sinks = {};
  weighing.weigh_only = true;
  return draw_any(layer, weighing);
}

void Block::swap(const Sweep& sweep) {
  const Key key = key_at(sweep.key, sweep.index, states_.size());
  const std::vector<int64_t>& swapped = seating_.swap(sweep.index, key, totals());
  // The odd layers were written out before the last swap.
  for (size_t l = 1; sweep.last && l < states_.size(); l += 2) {
    const auto exchange = [&, width = layers_[l].sites()](auto* out) {
      for (const int64_t row : swapped) {
        auto* lower = out + row * width;
        std::swap_ranges(lower, lower + width, lower + network_.chains() * width);
      }
    };
    layers_[l].out ? exchange(layers_[l].out) : exchange(layers_[l].out_indices);
  }
}

const double* Block::totals() {
  double* totals = totals_.at(0);
  std::fill_n(totals, rows_, 0.0);
  for (size_t l = 0; l < states_.size(); ++l) {
    for (int64_t tile = 0; tile < tiles_of(layers_[l]); ++tile) {
      const double* terms = states_[l].totals.at(tile * rows_);
      for (int64_t row = 0; row < rows_; ++row) totals[row] += terms[row];
    }
  }
  return totals;
}

}  // namespace fastrbm::cpu
