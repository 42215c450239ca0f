#include "cpu/outer.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/dense_contrast.h"

namespace fastrbm::cpu {
namespace {

// Adding a listed row costs about as much as two and a half rows of a dense product.
constexpr double kDensest = 0.35;

// Writing a row of the result, in listed rows.
constexpr int64_t kUnitCost = 12;

// The rows of one pass, whose right factors then lie in L1 and L2.
constexpr int64_t kPassRows = 256;

// Each pass of a contrast packs the weights again, so it takes more rows. They must fit in L2.
constexpr int64_t kContrastRows = 512;

// Up to this many multiply-adds, dense products are faster than lists of any length.
constexpr double kSmallContrast = 1 << 22;

// Up to this many rows, or weights, making the lists costs more than they can save.
constexpr int64_t kUnlistedRows = 32, kUnlistedWeights = 1 << 12;

// Beyond this many rows, a product with weights that fit in no cache repays packing them.
constexpr int64_t kFewUncachedRows = 48;

// As kUnlistedRows for a step in place, where lists also need a pass to subtract their gradient.
constexpr int64_t kDescentRows = 48;

// A step on a larger model than this is faster by a BLAS, which needs no room for the gradient.
constexpr int64_t kWeightsToARow = 1 << 18;

// Zeros and ones as bits, both ways round. Each batch starts at a multiple of 64 rows.
class SparseBits {
 public:
  SparseBits(std::initializer_list<Batched> batches, int64_t units, const Runtime& runtime)
      : units_(units) {
    std::vector<Batched> bands;
    double values = 0;
    for (const Batched& batch : batches) {
      for (int64_t row = 0; row < batch.rows; row += kTile) {
        bands.push_back({batch.values.from(row, 0), width_at(row, batch.rows)});
      }
      values += double(batch.rows) * units;
    }
    const int64_t across = divide_up(units, kTile), down = bands.size();
    rows = down * kTile;
    by_row_ = Buffer<uint64_t>(across * rows), by_unit_ = Buffer<uint64_t>(down * units);
    std::atomic<int64_t> ones{0};
    std::atomic<bool> good{values > 0};
    runtime.each(down * across, kReadCost * values, [&](int64_t i) {
      if (!good) return;
      const int64_t band = i / across, tile = i % across;
      const int64_t found = runtime.kernels->read_bits(
          bands[band].values.from(0, tile * kTile), int(bands[band].rows),
          width_at(tile * kTile, units), by_row_.at(tile * rows + band * kTile),
          by_unit_.at(band * units + tile * kTile));
      if (found < 0 || (ones += found) > kDensest * values) good = false;
    });
    usable = good;
  }

  Source by_row() const { return {units_, rows, by_row_.at(0), nullptr, nullptr}; }
  // The transpose of `count` rows from `first` on.
  Source by_unit(int64_t first, int64_t count) const {
    return {count, units_, by_unit_.at(first / kTile * units_), nullptr, nullptr};
  }

  int64_t rows;  // with the padding
  bool usable;

 private:
  int64_t units_;
  Buffer<uint64_t> by_row_, by_unit_;
};

// For each row of a source, the units that are on.
class Listing {
 public:
  Listing(const Source& source, const Kernels& kernels)
      : source_(source),
        kernels_(kernels),
        order_(source.rows),
        changes_(source.rows),
        costs_(source.rows + 1) {
    int64_t longest = 0;
    for (int64_t row = 0; row < source.rows; ++row) {
      const int64_t length = kernels.count_changes(source, row);
      longest = std::max(longest, length);
      costs_[row + 1] = costs_[row] + length + kUnitCost;
    }
    std::iota(order_.at(0), order_.at(source.rows), 0);
    // A round size is likely to be that of the last call too.
    const int64_t capacity = divide_up(longest, kTile) * kTile + kListSlack;
    indices_ = Buffer<uint32_t>(source.rows * capacity);
    lists = {changes_.at(0), indices_.at(0), capacity};
  }

  // Lists one of `count` shares of the rows, and returns its bounds. The shares have equally many
  // ones, as the middle of an image has most of them.
  std::pair<int64_t, int64_t> list(int64_t share, int64_t count) const {
    const auto bound = [&](int64_t i) {
      return std::lower_bound(costs_.begin(), costs_.end(), costs_.back() * i / count) -
             costs_.begin();
    };
    const int64_t first = bound(share), end = bound(share + 1);
    if (first < end) kernels_.list_changes(source_, {order_.at(first), end - first}, lists);
    return {first, end};
  }

  // Adds up the entries of a row of values that a list picks.
  double sum(int64_t row, Matrix values) const {
    const uint32_t* list = lists.indices + row * lists.capacity;
    double totals[4] = {};
    for (uint32_t i = 0; i < lists.changes[row].added; ++i) totals[i % 4] += values(0, list[i]);
    return (totals[0] + totals[1]) + (totals[2] + totals[3]);
  }

  // That of adding up all the listed rows over so many columns, in multiply-adds.
  double cost(int64_t columns) const { return 2.0 * costs_.back() * columns; }

  Lists lists;

 private:
  Source source_;
  const Kernels& kernels_;
  Buffer<int32_t> order_;
  Buffer<Changes> changes_;
  Buffer<uint32_t> indices_;
  std::vector<int64_t> costs_;
};

// One pass of a contrast. If it `adds`, the gradients hold those of the passes before it.
bool contrast_once(const Contrast& job, const Contrasted& out, bool adds, const Runtime& runtime) {
  const auto& [data, samples] = job.phases;
  const SparseBits bits({data, samples}, job.visibles, runtime);
  if (!bits.usable) return false;
  const Kernels& kernels = *runtime.kernels;
  const int64_t tiles = divide_up(job.hiddens, kTile), workers = runtime.workers();
  const auto padded = [&](int64_t row) {
    const int64_t given = job.phases[0].rows;
    return row < given ? row : row - given + divide_up(given, kTile) * kTile;
  };
  const int64_t rows = padded(data.rows + samples.rows - 1) + 1;
  std::vector<float> factors(rows);
  for (int64_t row = 0; row < data.rows + samples.rows; ++row)
    factors[padded(row)] = -job.shares(0, row);

  // [tile][row], and after those the visibles' part.
  std::vector<double> energies((tiles + 1) * rows);
  const Listing of_rows(bits.by_row(), kernels), of_units(bits.by_unit(0, rows), kernels);
  runtime.each(workers, of_rows.cost(kTile), [&](int64_t task) {
    for (auto [row, end] = of_rows.list(task, workers); row < std::min(end, rows); ++row) {
      energies[tiles * rows + row] = -of_rows.sum(row, job.visible_bias);
    }
    for (auto [unit, end] = of_units.list(task, workers); unit < end; ++unit) {
      out.visible_bias[unit] =
          of_units.sum(unit, {factors.data(), 0, 1}) + (adds ? out.visible_bias[unit] : 0);
    }
  });

  const int64_t room = (2 * rows + std::max(rows, job.visibles)) * kTile;
  const Buffer<float> scratch(std::min(workers, tiles) * room);
  runtime.share(tiles, 2 * of_rows.cost(job.hiddens), [&](int64_t tile, int64_t worker) {
    const int64_t column = tile * kTile;
    const int width = width_at(column, job.hiddens);
    float *sums = scratch.at(worker * room), *means = sums + rows * kTile,
          *panel = means + rows * kTile;
    if (width < kTile) std::fill_n(sums, rows * kTile, 0.0f);
    kernels.add_outer({of_rows.lists,
                       0,
                       rows,
                       job.weight.from(0, column),
                       {},
                       job.visibles,
                       width,
                       panel,
                       sums,
                       kTile,
                       false});
    score_tile(job, tile, rows, sums, means, &energies[tile * rows], kernels);
    kernels.add_outer({of_units.lists,
                       0,
                       job.visibles,
                       {means, width, 1},
                       {factors.data(), 1, 0},
                       rows,
                       width,
                       panel,
                       out.weight + column,
                       job.hiddens,
                       adds});
    // The panel is left holding each row's means times its factor.
    double totals[kTile] = {};
    if (adds) std::copy_n(out.hidden_bias + column, width, totals);
    for (int64_t at = 0; at < rows * kTile; at += kTile) {
      for (int j = 0; j < kTile; ++j) totals[j] += panel[at + j];
    }
    std::copy_n(totals, width, out.hidden_bias + column);
  });

  bool finite = true;
  for (int64_t row = 0; row < data.rows + samples.rows; ++row) {
    double total = 0;
    for (int64_t tile = 0; tile <= tiles; ++tile) total += energies[tile * rows + padded(row)];
    finite &= std::isfinite(out.energies[row] = total);
  }
  return finite;
}

bool contrast_by_lists(const Contrast& job, const Contrasted& out, const Runtime& runtime) {
  const int64_t passes = divide_up(job.rows(), kContrastRows);
  for (int64_t pass = 0; pass < passes; ++pass) {
    ContrastPart part(job, pass, passes);
    const Contrasted own = {part.energies.data(), out.weight, out.visible_bias, out.hidden_bias};
    if (!contrast_once(part.job, own, pass > 0, runtime)) return false;
    part.place_energies(out.energies);
  }
  return true;
}

}  // namespace

ContrastPart::ContrastPart(const Contrast& whole, int64_t index, int64_t count) : job(whole) {
  int64_t offset = 0;
  for (const int i : {0, 1}) {
    const int64_t rows = whole.phases[i].rows, first = rows * index / count;
    job.phases[i] = {whole.phases[i].values.from(first, 0), rows * (index + 1) / count - first};
    starts_[i] = offset + first;
    offset += rows;
  }
  energies.resize(job.rows());
  shares_.reserve(job.rows());
  for (const int i : {0, 1}) {
    for (int64_t r = 0; r < job.phases[i].rows; ++r)
      shares_.push_back(whole.shares(0, starts_[i] + r));
  }
  job.shares = {shares_.data(), 0, 1};
}

void ContrastPart::place_energies(float* all) const {
  const auto middle = energies.begin() + job.phases[0].rows;
  std::copy(energies.begin(), middle, all + starts_[0]);
  std::copy(middle, energies.end(), all + starts_[1]);
}

void score_tile(const Contrast& job, int64_t tile, int64_t rows, const float* sums, float* means,
                double* energies, const Kernels& kernels) {
  Layer layer;
  layer.units = width_at(tile * kTile, job.hiddens), layer.out = means;
  layer.location = {job.hidden_bias.from(0, tile * kTile).data, job.hidden_bias.across};
  const Inflow below = {sums, nullptr, {}};
  kernels.score({{&layer, 0, 0, rows}, &below, true, energies});
}

bool sum_outer_products(const OuterProducts& terms, float* out, const Runtime& runtime) {
  const SparseBits bits({{terms.left, terms.rows}}, terms.left_units, runtime);
  if (!bits.usable) return false;
  // Each thread takes some left units through every tile, so it lists and writes only its own.
  const int64_t tasks = std::min(runtime.workers(), divide_up(terms.left_units, kTile));
  const int64_t panel = std::min(terms.rows, kPassRows) * kTile, columns = terms.right_units;
  const Buffer<float> panels(tasks * panel);
  for (int64_t row = 0; row < terms.rows; row += kPassRows) {
    const int64_t rows = std::min(kPassRows, terms.rows - row);
    const Listing units(bits.by_unit(row, rows), *runtime.kernels);
    runtime.each(tasks, units.cost(columns), [&](int64_t task) {
      const auto [first, end] = units.list(task, tasks);
      for (int64_t column = 0; column < columns; column += kTile) {
        runtime.kernels->add_outer({units.lists, first, end, terms.right.from(row, column),
                                    terms.factors.from(row, 0), rows, width_at(column, columns),
                                    panels.at(task * panel), out + column, columns, row > 0});
      }
    });
    runtime.poll();
  }
  return true;
}

bool contrast(const Contrast& job, const Contrasted& out, const Runtime& runtime) {
  const int64_t rows = job.rows(), weights = job.visibles * job.hiddens;
  const int64_t most_rows = weights < kUncachedWeights ? kFewRows : kFewUncachedRows;
  const bool may_be_dense =
      is_read_in_place(job.weight) && (rows <= most_rows || weights <= kCachedWeights);
  const bool small = rows <= kUnlistedRows || weights <= kUnlistedWeights ||
                     double(rows + kUnitCost) * weights <= kSmallContrast;
  return (!(may_be_dense && small) && contrast_by_lists(job, out, runtime)) ||
         (may_be_dense && contrast_densely(job, out, runtime));
}

bool descend(Contrast job, float rate, const Runtime& runtime) {
  const int64_t given = job.phases[0].rows, drawn = job.phases[1].rows;
  const int64_t visibles = job.visibles, hiddens = job.hiddens;
  if (!job.is_contiguous()) return false;
  const std::vector<float> shares = job.equal_shares(rate);
  job.shares = {shares.data(), 0, 1};
  if (given + drawn <= kDescentRows) return descend_densely(job, runtime);
  if (visibles * hiddens > kWeightsToARow * (given + drawn)) return false;
  const Buffer<float> energies(given + drawn), moves((visibles + 1) * hiddens + visibles);
  const Contrasted out = {energies.at(0), moves.at(0), moves.at((visibles + 1) * hiddens),
                          moves.at(visibles * hiddens)};
  if (!contrast(job, out, runtime)) return false;
  const auto subtract = [](Matrix to, const float* from, int64_t count) {
    std::transform(to.data, to.data + count, from, const_cast<float*>(to.data),
                   std::minus<float>());
  };
  runtime.each(divide_up(visibles, kTile), 4.0 * visibles * hiddens, [&](int64_t band) {
    subtract(job.weight.from(band * kTile, 0), out.weight + band * kTile * hiddens,
             width_at(band * kTile, visibles) * hiddens);
  });
  subtract(job.visible_bias, out.visible_bias, visibles);
  subtract(job.hidden_bias, out.hidden_bias, hiddens);
  return true;
}

}  // namespace fastrbm::cpu
