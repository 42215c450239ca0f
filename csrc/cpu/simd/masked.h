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
  if (!keys) return range;
  const auto sees_none = [&](int first) { return !bits_of(read<Ints>(keys + first) <= key); };
  while (range.end >= kLanes && sees_none(range.end - kLanes)) range.end -= kLanes;
  while (range.end > 0 && keys[range.end - 1] > key) --range.end;
  while (range.first + kLanes <= range.end && sees_none(range.first)) range.first += kLanes;
  while (range.first < range.end && keys[range.first] > key) ++range.first;
  return range;
}

FASTRBM_INLINE int32_t highest_of(const int32_t* keys, int count) {
  int32_t highest = INT32_MIN;
  for (int j = 0; j < count; ++j) highest = keys[j] > highest ? keys[j] : highest;
  return highest;
}

struct Columns {
  const int32_t* keys;
  int groups;
  int32_t lowest = INT32_MAX, highest = INT32_MIN, highest_in[kColumnGroups];

  FASTRBM_INLINE Columns(const int32_t* all, int width)
      : keys(all), groups((width + kGroupWidth - 1) / kGroupWidth) {
    for (int g = 0; g < groups; ++g) {
      int32_t high = INT32_MIN, low = lowest;
      for (int j = g * kGroupWidth, end = int(smaller(j + kGroupWidth, width)); j < end; ++j) {
        high = all[j] > high ? all[j] : high, low = all[j] < low ? all[j] : low;
      }
      highest_in[g] = high, lowest = low;
      if (high > highest) highest = high;
    }
  }

  // Selects, where multiplying would let NaN through.
  FASTRBM_INLINE void hide(int32_t key, Floats* row) const {
    if (key <= lowest) return;
    FASTRBM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v == groups * kGroupVectors) break;
      row[v] = Floats(Ints(row[v]) & (read<Ints>(keys + v * kLanes) >= key));
    }
  }
};

// Asks for 64 floats, which need not exist.
FASTRBM_INLINE void prefetch_run(const float* from, int64_t offset) {
  for (int i = 0; i < kTile; i += 16) prefetch(from, 4 * (offset + i));
  prefetch(from, 4 * (offset + kTile - 1));
}

// At most 64 terms of a product, from `first` on, with the right factor packed and masked.
class Terms {
 public:
  FASTRBM_INLINE Terms(const MaskedProduct& job, const Columns& columns, int64_t first, Range rows)
      : left_(job.left.from(0, first)), rows_(rows), groups_(columns.groups), width_(job.width) {
    const int depth = int(smaller(kTile, job.depth - first));
    const int32_t* keys = job.term_keys ? job.term_keys + first : nullptr;
    any_ = seen_by(columns.highest, keys, depth);
    if (are_none()) return;
    const Matrix right = job.right.from(first, 0);
    // A narrow factor that needs neither a mask nor padding is a panel as it lies.
    const bool in_place = !keys && right.across == 1 && right.down == width_ && width_ < kTile &&
                          rows.end - rows.first > 1 &&
                          width_ % (width_ <= kLanes && kLanes == 16 ? kLanes : kGroupWidth) == 0;
    const int padded = rows.end - rows.first == 1 && groups_ > 1 ? kTile : groups_ * kGroupWidth;
    if (!in_place) pack_matrix(right, depth, width_, reinterpret_cast<float*>(panel_), padded);
    packed_ = in_place ? right.data : reinterpret_cast<const float*>(panel_);
    pitch_ = in_place ? width_ : kTile;
    const Columns own = columns;  // which no store to the panel can change
    for (int k = any_.first, end = any_.end; keys && k < end; ++k) own.hide(keys[k], panel_[k]);
    for (int g = 0; g < groups_; ++g) {
      terms_[g] = seen_by(columns.highest_in[g], keys, depth);
      own_rows_[g] = seen_by(columns.highest_in[g], job.row_keys, rows.end);
    }
    fetches_left_ = left_.down == 1 && left_.across > kTile && first + kTile < job.depth;
    const int turns = (rows.end - rows.first) / kProductRows * groups_;
    next_ = {right.data, 4 * kTile * right.down,
             4 * (right.across == 1 ? right.down : right.across), kTile / (turns + 1) + 1};
    // Runs that overlap are one stream, which the hardware fetches itself.
    if (first + kTile >= job.depth || next_.stride < 4 * kTile) next_.left = 0;
  }

  FASTRBM_INLINE bool are_none() const { return any_.first == any_.end; }

  // Adds them to the sums of the kProductRows rows from `row` on, or else sets those sums to them.
  template <bool Adds>
  FASTRBM_INLINE void apply(int row, Row* sums) {
    const StridedRows<kProductRows> factors(left_, row, rows_.end);
    for (int r = 0; left_.across == 1 && left_.down > kTile && r < kProductRows; ++r) {
      prefetch_run(left_.data, (row + kProductRows + r) * left_.down);
    }
    // A transposed factor's next terms: four cache lines for each row.
    for (int i = 4 * row; fetches_left_ && i < 4 * (row + kProductRows); ++i) {
      prefetch(left_.data, 4 * ((kTile + i % kTile) * left_.across + i / kTile * 16));
    }
    for (int g = 0; g < groups_; ++g) {
      next_.advance();
      const bool unseen = row + kProductRows <= own_rows_[g].first || row >= own_rows_[g].end;
      if (Adds && unseen) continue;
      const Range terms = unseen ? Range{} : terms_[g];
      if (kLanes == 16 && width_ <= kLanes) {
        multiply<Adds, 1>(factors, terms, 0, sums);
      } else if (kLanes == 16 && width_ <= 3 * kLanes) {
        multiply<Adds, kLanes == 16 ? 3 : 1>(factors, terms, 0, sums);
      } else {
        multiply<Adds, kGroupVectors>(factors, terms, g * kGroupVectors, sums);
      }
    }
  }

  // Adds them to the sums of the only row, which has registers for all of its columns.
  FASTRBM_INLINE void apply_to_one(Row* sums) {
    const StridedRows<1> factors(left_, rows_.first, rows_.end);
    if (groups_ == 1) return multiply<true, kGroupVectors>(factors, any_, 0, sums);
    for (int v = 0; v < groups_ * kGroupVectors; v += vectors_for(1)) {
      next_.advance();
      multiply<true, vectors_for(1)>(factors, any_, v, sums);
    }
  }

 private:
  template <bool Adds, int Vectors, int Rows>
  FASTRBM_INLINE void multiply(const StridedRows<Rows>& factors, Range terms, int first_vector,
                               Row* sums) const {
    Floats total[Rows][Vectors] = {};
    factors.add_products(packed_ + first_vector * kLanes, pitch_, terms.first, terms.end, total);
    FASTRBM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FASTRBM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Floats& sum = sums[r][first_vector + v];
        sum = Adds ? sum + total[r][v] : total[r][v];
      }
    }
  }

  alignas(64) Row panel_[kTile];
  const Matrix left_;
  const Range rows_;
  const int groups_, width_;
  const float* packed_;
  int pitch_;
  bool fetches_left_;
  Range any_, terms_[kColumnGroups], own_rows_[kColumnGroups];
  Lookahead next_;
};

// Turns sums into rows of the result.
class Finisher {
 public:
  FASTRBM_INLINE Finisher(const MaskedProduct& job, const Columns& columns)
      : job_(job), columns_(columns) {
    if (job.bias.data) pack_matrix(job.bias, 1, job.width, reinterpret_cast<float*>(bias_));
  }

  FASTRBM_INLINE void finish(int first, int end, Row* sums) const {
    const int width = job_.width, vectors = (width + kLanes - 1) / kLanes, count = end - first;
    for (int r = 0; job_.row_keys && r < count; ++r)
      columns_.hide(job_.row_keys[first + r], sums[r]);
    for (int r = 0; job_.bias.data && r < count; ++r) {
      for (int v = 0; v < vectors; ++v) sums[r][v] += bias_[v];
    }
    for (int r = 0; job_.activation != Activation::kNone && r < count; ++r) {
      activate(job_.activation, sums[r], vectors);
    }
    const int64_t stride = job_.out_stride;
    float* out = job_.out + first * stride;
    for (int r = 0; r < count; ++r, out += stride) {
      if (stride > kTile) prefetch_run(out, 8 * stride);
      write_row(out, sums[r], width);
    }
  }

  FASTRBM_INLINE void clear(int first, int end) const {
    if (first == end) return;
    const Row zeros = {};
    float* const out = job_.out;
    const int64_t stride = job_.out_stride;
    for (int r = first, width = job_.width; r < end; ++r) write_row(out + r * stride, zeros, width);
  }

 private:
  const MaskedProduct& job_;
  const Columns columns_;
  Row bias_;
};

// With one panel of terms, each few rows are finished while they are in the first-level cache.
// False if the mask leaves no terms.
bool multiply_shallow(const MaskedProduct& job, const Columns& columns, Range rows,
                      const Finisher& finisher) {
  Terms terms(job, columns, 0, rows);
  for (int row = rows.first; row < rows.end && !terms.are_none(); row += kProductRows) {
    alignas(64) Row sums[kProductRows];
    terms.apply<false>(row, sums);
    finisher.finish(row, int(smaller(row + kProductRows, rows.end)), sums);
  }
  return !terms.are_none();
}

void masked_product(const MaskedProduct& job) {
  const Columns columns(job.column_keys, job.width);
  const Range rows = seen_by(columns.highest, job.row_keys, job.rows);
  const int count = rows.end - rows.first;
  const Finisher finisher(job, columns);
  finisher.clear(0, rows.first), finisher.clear(rows.end, job.rows);
  if (count == 0) return;
  if (count > 1 && job.depth <= kTile && multiply_shallow(job, columns, rows, finisher)) return;

  alignas(64) Row sums[kMaskedRows + kProductRows];
  // A zero that the compiler could see would turn this into a slow string instruction.
  const Floats zero = Floats(in_order(Words{}));
  for (int r = 0; r < (count == 1 ? 1 : count + kProductRows); ++r) {
    FASTRBM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (count == 1 || v < columns.groups * kGroupVectors) sums[r][v] = zero;
    }
  }
  for (int64_t first = 0; first < job.depth; first += kTile) {
    Terms terms(job, columns, first, rows);
    if (terms.are_none()) continue;
    if (count == 1) terms.apply_to_one(sums);
    for (int r = 0; count > 1 && r < count; r += kProductRows)
      terms.apply<true>(rows.first + r, sums + r);
  }
  finisher.finish(rows.first, rows.end, sums);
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
