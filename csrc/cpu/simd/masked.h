// The three products of a masked layer. Each result adds its terms in order, 64 at a time, so
// neither the division of the work nor the other rows can change it.
#pragma once

#include "cpu/simd/activations.h"
#include "cpu/simd/products.h"
#include "cpu/simd/strided.h"

namespace fastrbm::cpu::FASTRBM_ISA {
namespace {

// The empty part of the mask is skipped for this many columns at a time.
constexpr int kGroupVectors = vectors_for(kProductRows), kGroupWidth = kGroupVectors * kLanes;
constexpr int kColumnGroups = kTile / kGroupWidth;

struct Range {
  int first, end;
};

// The shortest range that holds all of the `count` keys that `key` sees. Without keys it sees all.
FASTRBM_INLINE Range seen_by(int32_t key, const int32_t* keys, int count) {
  Range range = {0, count};
  while (keys && range.end > 0 && keys[range.end - 1] > key) --range.end;
  while (keys && range.first < range.end && keys[range.first] > key) ++range.first;
  return range;
}

struct Columns {
  const int32_t* keys;
  int groups;
  int32_t lowest = INT32_MAX, highest = INT32_MIN, highest_in[kColumnGroups];

  FASTRBM_INLINE Columns(const int32_t* all, int width)
      : keys(all), groups((width + kGroupWidth - 1) / kGroupWidth) {
    for (int j = 0; j < width; ++j) {
      int32_t& own = highest_in[j / kGroupWidth];
      if (j % kGroupWidth == 0 || keys[j] > own) own = keys[j];
      if (keys[j] > highest) highest = keys[j];
      if (keys[j] < lowest) lowest = keys[j];
    }
  }

  // Selects, where multiplying would let NaN through.
  FASTRBM_INLINE void hide(int32_t key, Floats* row) const {
    if (key <= lowest) return;
    for (int v = 0; v < groups * kGroupVectors; ++v) {
      row[v] = Floats(Ints(row[v]) & (read<Ints>(keys + v * kLanes) >= key));
    }
  }
};

// Asks for 64 floats, which need not exist.
FASTRBM_INLINE void prefetch_run(const float* from, int64_t offset) {
  for (int i = 0; i < kTile; i += 16) prefetch(from, 4 * (offset + i));
  prefetch(from, 4 * (offset + kTile - 1));
}

// Adds at most 64 terms, from `first` on, to the sums of `rows`.
void add_terms(const MaskedProduct& job, const Columns& columns, int64_t first, Range rows,
               Row* sums) {
  const int depth = int(smaller(kTile, job.depth - first));
  const int32_t* keys = job.term_keys ? job.term_keys + first : nullptr;
  const Range any = seen_by(columns.highest, keys, depth);
  if (any.first == any.end) return;
  alignas(64) Row panel[kTile];
  const Matrix left = job.left.from(0, first), right = job.right.from(first, 0);
  // A narrow factor that needs neither a mask nor padding is a panel as it lies.
  const bool in_place =
      !keys && right.across == 1 && right.down == job.width && job.width < kTile &&
      job.width % (job.width <= kLanes && kLanes == 16 ? kLanes : kGroupWidth) == 0;
  if (!in_place) pack_matrix(right, depth, job.width, reinterpret_cast<float*>(panel));
  const float* packed = in_place ? right.data : reinterpret_cast<const float*>(panel);
  for (int k = any.first; keys && k < any.end; ++k) columns.hide(keys[k], panel[k]);
  Range terms[kColumnGroups], own_rows[kColumnGroups];
  for (int g = 0; g < columns.groups; ++g) {
    terms[g] = seen_by(columns.highest_in[g], keys, depth);
    own_rows[g] = seen_by(columns.highest_in[g], job.row_keys, rows.end);
  }

  const int turns = (rows.end - rows.first) / kProductRows * columns.groups;
  Lookahead next = {right.data, 4 * kTile * right.down,
                    4 * (right.across == 1 ? right.down : right.across), kTile / (turns + 1) + 1};
  // Runs that overlap are one stream, which the hardware fetches itself.
  if (first + kTile >= job.depth || next.stride < 4 * kTile) next.left = 0;
  for (int row = rows.first; row < rows.end; row += kProductRows) {
    const StridedRows<kProductRows> factors(left, row, rows.end);
    for (int r = 0; left.across == 1 && left.down > kTile && r < kProductRows; ++r) {
      prefetch_run(left.data, (row + kProductRows + r) * left.down);
    }
    for (int g = 0; g < columns.groups; ++g) {
      next.advance();
      if (row + kProductRows <= own_rows[g].first || row >= own_rows[g].end) continue;
      const auto add = [&](auto& total) __attribute__((always_inline)) {
        factors.add_products(packed + g * kGroupWidth, in_place ? job.width : kTile, terms[g].first,
                             terms[g].end, total);
        FASTRBM_UNROLL
        for (int r = 0; r < kProductRows; ++r) {
          FASTRBM_UNROLL
          for (unsigned v = 0; v < sizeof total[0] / sizeof(Floats); ++v)
            sums[row + r][g * kGroupVectors + v] += total[r][v];
        }
      };
      if (kLanes == 16 && job.width <= kLanes) {
        Floats total[kProductRows][1] = {};
        add(total);
      } else {
        Floats total[kProductRows][kGroupVectors] = {};
        add(total);
      }
    }
  }
}

void masked_product(const MaskedProduct& job) {
  const Columns columns(job.column_keys, job.width);
  const Range rows = seen_by(columns.highest, job.row_keys, job.rows);
  alignas(64) Row sums[kMaskedRows + kProductRows];
  for (int r = rows.first; r < rows.end + kProductRows; ++r) {
    FASTRBM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v < columns.groups * kGroupVectors) sums[r][v] = Floats{};
    }
  }
  for (int64_t first = 0; first < job.depth && rows.first < rows.end; first += kTile) {
    add_terms(job, columns, first, rows, sums);
  }

  MatrixReader biases(job.bias, job.width);
  const Span bias = job.bias.data ? biases(0) : Span{};
  const int vectors = (job.width + kLanes - 1) / kLanes;
  const Row zeros = {};
  for (int r = 0; r < job.rows; ++r) {
    const bool seen = r >= rows.first && r < rows.end;
    if (job.out_stride > kTile) prefetch_run(job.out, (r + 8) * job.out_stride);
    if (seen) {
      if (job.row_keys) columns.hide(job.row_keys[r], sums[r]);
      for (int v = 0; bias.data && v < vectors; ++v) sums[r][v] += bias[v];
      if (job.activation != Activation::kNone) activate(job.activation, sums[r], vectors);
    }
    write_row(job.out + r * job.out_stride, seen ? sums[r] : zeros, job.width);
  }
}

void apply_slopes(const Slopes& job) {
  MatrixReader grads(job.grad, job.width), outputs(job.output, job.width);
  const Activation activation = job.activation;
  Row total = {};
  for (int64_t first = 0; first < job.rows; first += kTile) {
    Row part = {};
    for (int64_t r = first; r < smaller(first + kTile, job.rows); ++r) {
      prefetch_run(job.grad.data, (r + 8) * job.grad.down);
      prefetch_run(job.output.data, (r + 8) * job.output.down);
      const Span grad = grads(r), y = activation == Activation::kNone ? Span{} : outputs(r);
      for (int v = 0; v < kVectors; ++v) {
        const Floats below = y.data ? grad[v] * slope_at(activation, y[v]) : grad[v];
        part[v] += below;
        if (job.out) write(job.out + r * job.out_stride + v * kLanes, below);
      }
    }
    for (int v = 0; v < kVectors; ++v) total[v] += part[v];
  }
  if (job.sums) write_row(job.sums, total, job.width);
}

}  // namespace
}  // namespace fastrbm::cpu::FASTRBM_ISA
