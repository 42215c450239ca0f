#include <algorithm>

#include "cuda/hardware.h"
#include "cuda/launch.h"

namespace fastrbm::cuda {
namespace {

// Calls visit(layer, link, the neighbour) for every link.
template <class Visit>
void for_each_link(Problem& problem, Visit visit) {
  for (int i = 0; i < problem.n_layers; ++i) {
    Layer& layer = problem.layers[i];
    if (i > 0) visit(layer, layer.links[0], problem.layers[i - 1]);
    if (i + 1 < problem.n_layers) visit(layer, layer.links[1], problem.layers[i + 1]);
  }
}

// Puts the messages in shared memory, and then the same share of every tile's weights, so that all
// warps wait equally long for the rest. Returns false if even the messages do not fit.
bool fill_shared_memory(Plan& plan) {
  Problem& problem = plan.problem;
  const int64_t room = std::min<int64_t>(plan.most_shared_bytes / sizeof(Fragment), INT16_MAX);
  int64_t used = sizeof(Header) / sizeof(Fragment), wanted = 0;
  for (int i = 0; i < problem.n_layers; ++i) {
    Layer& layer = problem.layers[i];
    const int64_t each = layer.sends_bits ? kBitFragments : problem.terms * kWarp;
    layer.message_offset = int16_t(used);
    // Bits are read in whole chunks.
    used += each * (layer.sends_bits ? 4 * divide_up(layer.tiles, 4) : layer.tiles);
    if (used * problem.groups > room) return false;
    problem.mail_bytes[i % 2] += int(each * layer.tiles * sizeof(Fragment));
    int& readers = problem.readers[1 - i % 2];
    readers = std::max(readers, std::min(layer.tiles, problem.team));
  }
  problem.gains_offset = int(used);
  used += plan.warps * kChains * sizeof(double) / sizeof(Fragment);
  problem.group_fragments = int(used);
  used *= problem.groups;
  for (int i = 0; i < problem.n_layers; ++i) {
    problem.layers[i].tables_offset = int16_t(used);
    used += divide_up(problem.layers[i].tiles, problem.team) * problem.table_lines * 4;
    if (used > room) return false;
  }
  const auto per_depth = [&](const Layer& layer, const Link& link) {
    return divide_up(layer.tiles, problem.team) * link.width * kWarp;
  };
  for_each_link(problem, [&](Layer& layer, Link& link, Layer&) {
    wanted += per_depth(layer, link) * link.depth;
  });
  plan.holds_weights = wanted <= room - used;
  // What one link leaves by rounding down goes to the next.
  for_each_link(problem, [&](Layer& layer, Link& link, Layer&) {
    link.cached_depth = int16_t(link.depth * std::min(wanted, room - used) / wanted);
    link.cache_offset = int(used);
    used += per_depth(layer, link) * link.cached_depth;
    wanted -= per_depth(layer, link) * link.depth;
  });
  plan.shared_bytes = int(used * sizeof(Fragment));
  return true;
}

}  // namespace

Problem outline(int rows, const std::vector<int>& sizes) {
  if (rows < 1 || sizes.size() < 2 || sizes.size() > size_t(kMostLayers) ||
      *std::min_element(sizes.begin(), sizes.end()) < 1) {
    throw std::invalid_argument("the sizes of a plan do not fit together");
  }
  Problem problem = {};
  problem.rows = problem.chains = rows;
  problem.rungs = problem.team = problem.groups = 1;
  problem.team_rows = kChains;
  problem.n_layers = int(sizes.size());
  for (int i = 0; i < problem.n_layers; ++i) {
    Layer& layer = problem.layers[i];
    layer.units = sizes[i];
    layer.tiles = tiles_of(sizes[i]);
    layer.first_tile = problem.tiles;
    layer.links[0].offset = layer.links[1].offset = -1;
    problem.tiles += layer.tiles;
  }
  return problem;
}

Scope scope_of(const std::vector<int>& kinds) {
  const auto light = [](int kind) { return is_light(Kind(kind)); };
  return std::all_of(kinds.begin(), kinds.end(), light) ? Scope::kLight : Scope::kAny;
}

Plan::Plan(int device, int rows, const std::vector<int>& sizes, const std::vector<int>& kinds,
           const std::vector<bool>& sends_bits, int terms, bool plain, bool by_row, int team,
           int groups, int rungs, bool whole)
    : device(device) {
  if (team < 1 || team > kMostTeam || groups < 1 || groups > kMostGroups || rungs < 1 ||
      rows % rungs != 0 || terms < 1 || terms > 3 || sends_bits.size() != sizes.size() ||
      (plain && std::count(sends_bits.begin(), sends_bits.end(), false))) {
    throw std::invalid_argument("the sizes of a plan do not fit together");
  }
  if (sizes.size() > size_t(kMostLayers) || (whole && rungs > groups * kChains)) return;
  problem = outline(rows, sizes);
  problem.rungs = rungs;
  problem.chains = rows / rungs;
  problem.team = team;
  problem.groups = groups;
  problem.team_rows = whole ? groups * kChains / rungs * rungs : groups * kChains;
  problem.terms = terms;
  problem.scope = plain ? Scope::kPlain : scope_of(kinds);
  problem.table_lines = kStepLines + 2 * plain * (by_row ? groups * kChains : 1);
  int tiles[2] = {};  // the most in a layer, by parity
  for (int i = 0; i < problem.n_layers; ++i) {
    problem.layers[i].sends_bits = sends_bits[i];
    tiles[i % 2] = std::max(tiles[i % 2], problem.layers[i].tiles);
  }
  int64_t packed = 0;
  for_each_link(problem, [&](Layer& layer, Link& link, Layer& source) {
    link.offset = int(packed);
    link.depth = source.sends_bits ? int(divide_up(source.tiles, 4)) : source.tiles;
    link.width = int16_t(source.sends_bits ? kBitChunk : terms);
    packed +=
        layer.tiles * (int64_t(link.depth) * link.width * kWarp + (source.sends_bits ? 4 : 0));
    packed = divide_up(packed, 8) * 8;  // to a line of the cache
  });
  packed_bytes = packed * int64_t(sizeof(Fragment));
  blocks = divide_up(rows, problem.team_rows) * team;
  kept_values = blocks / team * groups * problem.tiles * 8 * kWarp;
  const int64_t wanted = divide_up(tiles[0], team) + divide_up(tiles[1], team);
  warps = int(std::min<int64_t>(wanted, most_warps(problem.scope) / groups));
  // With at most four tiles each, the warps of half the team would have a scheduler to themselves.
  is_busy = team == 1 || std::max(tiles[0], tiles[1]) > 2 * team;
  has_room = blocks <= attribute(cudaDevAttrMultiProcessorCount, device);
  most_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  const bool clusters = attribute(cudaDevAttrComputeCapabilityMajor, device) >= 9;
  fits =
      std::max(blocks, packed) <= INT32_MAX && (team == 1 || clusters) && fill_shared_memory(*this);
  if (fits && team > 1) {
    // A cluster must lie within one GPC, so some processors are out of its reach.
    const int64_t resident = resident_clusters(*this);
    fits = resident > 0;
    has_room &= blocks <= resident * team;
  }
}

const char* device_type() { return kDeviceType; }

void check_device(int device) {
  if (attribute(cudaDevAttrComputeCapabilityMajor, device) < 8) {
    throw std::runtime_error("the GPU is older than compute capability 8.0");
  }
}

}  // namespace fastrbm::cuda
