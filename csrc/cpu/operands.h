// Broadcasting strided tensors against a batch shape, without copying them.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/problem.h"

namespace fastrbm::cpu {

// Makes the operands of one call, and must outlive them.
class Batch {
 public:
  using Sizes = std::vector<int64_t>;

  explicit Batch(Sizes shape);

  int64_t rows() const { return rows_; }

  // Throws std::invalid_argument unless `shape` broadcasts to (batch..., units).
  template <class T>
  Operand<T> operand(const T* data, const Sizes& shape, const Sizes& strides, int64_t units) {
    const std::vector<Axis>& axes = row_axes(shape, strides, units);
    const int64_t unit_stride = shape.empty() || shape.back() == 1 ? 0 : strides.back();
    return {data, unit_stride, axes.data(), int(axes.size())};
  }

 private:
  const std::vector<Axis>& row_axes(const Sizes& shape, const Sizes& strides, int64_t units);

  Sizes shape_;
  int64_t rows_ = 1;
  std::vector<std::vector<Axis>> axes_;  // Moving a vector leaves its elements in place.
};

// The first row of a matrix as consecutive floats, which are copied only if they are not.
class Consecutive {
 public:
  Consecutive() = default;
  Consecutive(Matrix row, int64_t count);
  Consecutive(Consecutive&&) = default;
  Consecutive& operator=(Consecutive&&) = default;

  const float* data = nullptr;  // null if the matrix is absent

 private:
  std::vector<float> copy_;
};

// The same for each of a layer's parameters.
class ConsecutiveParameters {
 public:
  // Parameter k is row(k).
  template <class Row>
  ConsecutiveParameters(const Row& row, int64_t count) {
    for (int k = 0; k < kMostParameters; ++k) data[k] = (own_[k] = {row(k), count}).data;
  }

  const float* data[kMostParameters];

 private:
  Consecutive own_[kMostParameters];
};

}  // namespace fastrbm::cpu
