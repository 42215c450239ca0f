#include "cpu/operands.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace fastrbm::cpu {

Batch::Batch(Sizes shape) : shape_(std::move(shape)) {
  for (const int64_t size : shape_) rows_ *= size;
}

const std::vector<Axis>& Batch::row_axes(const Sizes& shape, const Sizes& strides, int64_t units) {
  const auto require = [](bool fits) {
    if (!fits) throw std::invalid_argument("a tensor does not broadcast to its layer");
  };
  require(shape.size() == strides.size() && shape.size() <= shape_.size() + 1);
  require(shape.empty() || shape.back() == 1 || shape.back() == units);
  static const std::vector<Axis> kNone;
  if (shape.size() < 2) return kNone;
  std::vector<Axis>& axes = axes_.emplace_back();
  for (size_t back = 1; back <= shape_.size(); ++back) {
    const int64_t size = shape_[shape_.size() - back];
    const int64_t own = back < shape.size() ? shape[shape.size() - 1 - back] : 1;
    require(own == 1 || own == size);
    if (size == 1) continue;
    const int64_t stride = own == 1 ? 0 : strides[shape.size() - 1 - back];
    if (!axes.empty() && stride == axes.back().size * axes.back().stride) {
      axes.back().size *= size;
    } else {
      axes.push_back({size, stride});
    }
  }
  if (axes.size() == 1 && axes[0].stride == 0) axes.clear();
  return axes;
}

Consecutive::Consecutive(Matrix row, int64_t count) : data(row.data) {
  if (!data || row.across == 1) return;
  copy_.resize(count);
  for (int64_t i = 0; i < count; ++i) copy_[i] = row(0, i);
  data = copy_.data();
}

}  // namespace fastrbm::cpu
