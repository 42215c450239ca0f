// Matrices of doubles, laid out for the kernels that multiply them.
#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/runtime.h"

namespace fastrbm::cpu {

inline int64_t in_strips(int64_t columns) { return divide_up(columns, kStrip) * kStrip; }

// Rows that are padded to strips, and not initialised.
class DoubleRows {
 public:
  DoubleRows(int64_t count, int64_t width)
      : count(count), pitch(in_strips(width)), values_(count * pitch) {}
  double* operator[](int64_t row) const { return values_.at(row * pitch); }

  const int64_t count, pitch;

 private:
  Buffer<double> values_;
};

// Takes a row to bias + row @ matrix, and fills the last strip with `padding`.
class AffineMap {
 public:
  AffineMap(int64_t depth, int64_t width, double padding)
      : depth(depth),
        width(width),
        pitch(in_strips(width)),
        bias(pitch, padding),
        strips_(depth * pitch) {}

  // Sets each element to entry(row, column), which `cost`s that many multiply-adds. Each column's
  // rows come in order, on one thread.
  template <class Entry>
  void fill(const Runtime& runtime, double cost, const Entry& entry) {
    runtime.share(pitch / kStrip, cost * depth * pitch, [&](int64_t strip, int64_t) {
      const int64_t first = strip * kStrip, used = std::min<int64_t>(kStrip, width - first);
      for (int64_t k = 0; k < depth; ++k) {
        double* out = strips_.at((strip * depth + k) * kStrip);
        for (int64_t j = 0; j < used; ++j) out[j] = entry(k, first + j);
        std::fill(out + used, out + kStrip, 0.0);
      }
    });
  }

  // From `count` rows that are padded to strips, to as many.
  void apply(const Kernels& kernels, const double* rows, int64_t count, double* out) const {
    kernels.multiply_doubles(
        {rows, count, depth, in_strips(depth), strips_.at(0), bias.data(), pitch, out});
  }

  // That of a row and of a function of each result, in multiply-adds of floats.
  double row_cost() const { return (2.0 * depth + kDrawCost) * pitch; }

  const int64_t depth, width, pitch;
  std::vector<double> bias;

 private:
  Buffer<double> strips_;
};

// Runs task(first, count, scratch) on blocks of rows, with `room` doubles of scratch for each row.
template <class Task>
void in_blocks(const Runtime& runtime, int64_t rows, double row_cost, int64_t room,
               const Task& task) {
  constexpr int64_t kBand = 6, kMostRows = 48;
  const int64_t size = std::min(divide_up(rows, kBand * runtime.workers()) * kBand, kMostRows);
  const int64_t blocks = divide_up(rows, size);
  const Buffer<double> scratch(std::min(blocks, runtime.workers()) * size * room + 1);
  runtime.share(blocks, row_cost * rows, [&](int64_t block, int64_t worker) {
    task(block * size, std::min(size, rows - block * size), scratch.at(worker * size * room));
  });
}

}  // namespace fastrbm::cpu
