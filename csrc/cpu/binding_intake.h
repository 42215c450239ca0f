// Taking in the tensors of one call, which broadcast against a common batch shape.
#pragma once

#include <cmath>
#include <forward_list>
#include <limits>
#include <numeric>

#include "cpu/binding_gate.h"
#include "cpu/buffer.h"

namespace fastrbm::cpu {

// Calls on other devices and in other dtypes are common, so this spares them an exception.
inline bool is_cpu_float(py::handle x) {
  const Torch& torch = Torch::get();
  return torch.is_exactly_tensor(x) && torch.is_cpu.of(x).ptr() == Py_True &&
         torch.dtype.of(x).is(torch.float32);
}

// Arguments that are a user's `own` must pass every check of the op with
// nothing to convert. Whatever does not fit throws std::invalid_argument.
class Intake {
 protected:
  Intake(bool own, const Runtime& runtime) : runtime_(runtime), unchecked_(own) {}

  static Key key(int64_t seed, int64_t offset) { return {uint64_t(seed), uint64_t(offset)}; }

  static Kind kind_of(py::handle layer, const Items& classes) {
    const py::handle type = py::type::handle_of(layer);
    size_t kind = 0;
    while (kind < classes.size() && !type.is(classes[kind])) ++kind;
    require(kind < classes.size(), "a layer is of no known kind");
    return Kind(kind);
  }

  Strided checked(py::handle x, Type dtype) const {
    require(!unchecked_ || torch_.is_exactly_tensor(x), "expected a plain tensor");
    return {x, dtype};
  }

  Strided vector(py::handle x) const {
    Strided betas = checked(x, kFloat32);
    require(betas.shape.size() == 1 && betas.shape[0] > 1 && betas.strides[0] == 1,
            "betas must be a contiguous vector");
    return betas;
  }

  // Widens the batch shape to take in a tensor of (..., units). `bind` finds any conflict.
  Strided tensor(py::handle x, Type dtype) {
    Strided result = checked(x, dtype);
    const Integers& own = result.shape;
    if (own.size() > shape_.size() + 1)
      shape_.insert(shape_.begin(), own.size() - 1 - shape_.size(), 1);
    for (size_t back = 1; back < own.size(); ++back) {
      int64_t& size = shape_[shape_.size() - back];
      if (size == 1) size = own[own.size() - 1 - back];
    }
    return result;
  }

  Strided parameter(py::object x) {
    if (!PyFloat_CheckExact(x.ptr())) return tensor(x, kFloat32);
    const double value = PyFloat_AS_DOUBLE(x.ptr());
    require(std::abs(value) <= std::numeric_limits<float>::max(), "a number is no finite float");
    Strided number;
    number.data = &numbers_.emplace_front(value);
    number.owner = std::move(x);
    return number;
  }

  // Comes after every `tensor` and `parameter`, and before any `bind`.
  void settle_batch(py::handle batch) {
    if (!unchecked_) shape_ = batch.cast<Batch::Sizes>();
    for (const int64_t size : shape_) require(size >= unchecked_, "bad batch shape");
    batch_.emplace(shape_);
  }

  template <class T>
  void bind(const Strided& x, int64_t units, Operand<T>& operand) {
    if (!x.owner) return;
    operand = batch_->operand(static_cast<const T*>(x.data), x.shape.copy_to(sizes_),
                              x.strides.copy_to(strides_), units);
  }

  const Batch::Sizes& shape_of(int64_t units) {
    sizes_ = shape_;
    sizes_.push_back(units);
    return sizes_;
  }

  // Appends a new tensor, and returns its memory.
  template <class T>
  T* add(py::list& results, Integers shape, py::handle dtype = {}) const {
    const py::object tensor = new_empty(like_, shape, dtype);
    results.append(tensor);
    void* data = data_of(tensor);
    prefer_huge_pages(data, std::accumulate(shape.values, shape.values + shape.size(), sizeof(T),
                                            std::multiplies<size_t>()));
    return static_cast<T*>(data);
  }
  template <class T>
  T* add(py::list& results, std::initializer_list<int64_t> shape) const {
    return add<T>(results, Integers{shape.begin(), shape.size()});
  }
  template <class T>
  T* add(py::list& results, const Batch::Sizes& shape, py::handle dtype = {}) const {
    return add<T>(results, Integers{shape.data(), shape.size()}, dtype);
  }

  // Returns the results, or None if the work met a bad value.
  template <class Work>
  static py::object run(py::list results, const Work& work) {
    try {
      const py::gil_scoped_release unlocked;
      work();
    } catch (const BadValue&) {
      return py::none();
    }
    return std::move(results);
  }

  const Torch& torch_ = Torch::get();
  Runtime runtime_;
  bool unchecked_;
  py::object like_;  // gives the results their device and dtype
  Batch::Sizes shape_;
  std::optional<Batch> batch_;
  Batch::Sizes sizes_, strides_;  // scratch
  std::forward_list<float> numbers_;
};

}  // namespace fastrbm::cpu
