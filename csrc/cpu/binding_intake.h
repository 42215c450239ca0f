// Taking in the tensors of one call, which broadcast against a common batch shape.
#pragma once

#include <numeric>

#include "cpu/binding_tensors.h"
#include "cpu/buffer.h"

namespace fastrbm::cpu {

// It checks only what keeps the kernels within the tensors' memory, and throws
// std::invalid_argument for whatever does not fit. The ops' checks in Python do the explaining.
class Intake {
 protected:
  explicit Intake(const RuntimeArguments& settings) : runtime_(runtime_of(settings)) {}

  static Key key(int64_t seed, int64_t offset) { return {uint64_t(seed), uint64_t(offset)}; }

  // The tensors of a fastrbm.ops.Unit.
  struct Unit {
    Kind kind;
    Strided parameters[kMostParameters], scale;
  };

  static Kind known_kind(int64_t number) {
    require(number == int(number) && traits_of(Kind(number)).parameters,
            "a layer is of no known kind");
    return Kind(number);
  }

  Unit unit_of(py::handle layer) const {
    Unit unit;
    unit.kind = known_kind(torch_.kind.of(layer).cast<int64_t>());
    const py::dict tensors = torch_.tensors.called_on(layer);
    const size_t count = traits_of(unit.kind).parameters;
    require(tensors.size() == count + !torch_.scale.of(layer).is_none(),
            "a parameter is no tensor");
    size_t k = 0;
    for (const auto item : tensors) {
      (k < count ? unit.parameters[k] : unit.scale) = Strided(item.second, kFloat32);
      ++k;
    }
    return unit;
  }

  static Strided optional(py::handle x, Type dtype) {
    return x.is_none() ? Strided() : Strided(x, dtype);
  }

  static Strided vector(py::handle x) {
    Strided betas(x, kFloat32);
    require(betas.shape.size() == 1 && betas.shape[0] > 1 && betas.strides[0] == 1,
            "betas must be a contiguous vector");
    return betas;
  }

  // Comes before any `bind`.
  void set_batch(Batch::Sizes shape) {
    shape_ = std::move(shape);
    for (const int64_t size : shape_) require(size >= 0, "bad batch shape");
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
  py::object like_;  // gives the results their device and dtype
  Batch::Sizes shape_;
  std::optional<Batch> batch_;
  Batch::Sizes sizes_, strides_;  // scratch
};

// For a kernel that suits only some calls: returns None if `call` refuses its arguments.
template <class Call>
py::object if_suited(const Call& call) {
  try {
    return call();
  } catch (const std::invalid_argument&) {
    return py::none();
  }
}

}  // namespace fastrbm::cpu
