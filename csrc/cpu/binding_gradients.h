// The Python module's functions for the derivatives of an energy.
#pragma once

#include "cpu/binding_intake.h"
#include "cpu/energy_gradients.h"
#include "cpu/outer.h"

namespace fastrbm::cpu {

// The tensors of an energy's op: the given states, the weights, then the layers' parameters.
class GradientCall : Intake {
 public:
  // `means` are those of a last layer that was summed out, or None.
  GradientCall(py::handle grad, py::handle means, const Items& tensors, const Items& codes,
               const Items& needed, const RuntimeArguments& settings)
      : Intake(settings), grad_(grad, kFloat32), layers_(codes.size()) {
    require(layers_.size() > 1 && needed.size() == tensors.size(), "the lists do not fit");
    like_ = py::reinterpret_borrow<py::object>(grad);
    set_batch(grad_.shape.copy_to(sizes_));
    require(batch_->rows() > 0 && batch_->rows() <= kMostRows, "there are no rows, or too many");
    for (size_t i = 0; i < tensors.size(); ++i) {
      const bool indexed = i < layers_.size() && torch_.dtype.of(tensors[i]).is(torch_.int64);
      given_.emplace_back(tensors[i], indexed ? kInt64 : kFloat32);
      if (indexed) layers_[i].categories = codes[i].cast<int64_t>() / kCategory;
      require(!indexed || layers_[i].categories > 1, "only sites have indices");
      needed_.push_back(needed[i].cast<bool>());
    }
    means_ = optional(means, kFloat32);
    for (size_t l = 0; l < layers_.size(); ++l) {
      layers_[l].summed_out = means_.owner && l + 1 == layers_.size();
      require(!(layers_[l].summed_out && layers_[l].categories), "a weight holds integers");
      take_state(layers_[l].summed_out ? means_ : next(layers_[l].of_state), l);
    }
    for (size_t l = 1; l < layers_.size(); ++l) {
      const Strided& weight = next(layers_[l].of_weight);
      require(weight.has_shape({layers_[l - 1].units, layers_[l].units}), "a weight does not fit");
      layers_[l].weight = weight.matrix();
      products_ += double(batch_->rows()) * weight.shape[0] * weight.shape[1];
    }
    for (size_t l = 0; l < layers_.size(); ++l) {
      const int64_t code = codes[l].cast<int64_t>();
      const int count = traits_of(layers_[l].kind = known_kind(code % kTensor)).parameters;
      for (int k = 0; k < count; ++k) take_parameter(layers_[l].parameters[k], layers_[l].units);
      if (code & kScaled) take_parameter(layers_[l].scale, layers_[l].units);
    }
    require(outputs_.size() == given_.size(), "there are too many tensors");
    require(products_ <= kMostProducts || is_slow_in_torch(), "there is too much work");
  }

  // One for each tensor that needs it.
  py::object gradients() {
    sizes_ = shape_, sizes_.push_back(1);
    grad_.strides.copy_to(strides_), strides_.push_back(0);
    const auto [first, pitch] = rows_of<float>(grad_, 1);
    const Matrix grad = {first, pitch, 1};
    py::list results;
    for (size_t i = 0; i < given_.size(); ++i) {
      if (needed_[i]) *outputs_[i] = add<float>(results, given_[i].shape);
    }
    for (size_t l = 0; l < layers_.size(); ++l) {
      // Torch gathers the field from indices faster.
      const bool beside_sites = (l > 0 && layers_[l - 1].categories) ||
                                (l + 1 < layers_.size() && layers_[l + 1].categories);
      const bool left = layers_[l].categories || (beside_sites && !is_slow_in_torch());
      if (left && (layers_[l].of_state || layers_[l].scale.gradient)) return py::none();
    }
    std::vector<Buffer<float>> marks;
    for (GradientLayer& layer : layers_) {
      if (layer.indices) marks.push_back(mark(layer));
    }
    return run(results, [&] { energy_gradients(layers_, batch_->rows(), grad, runtime_); });
  }

 private:
  // As in fastrbm/units/codes.py.
  static constexpr int kTensor = 16, kScaled = 128, kCategory = 256;

  // Beside more multiply-adds Python costs nothing, and a BLAS is faster.
  static constexpr double kMostProducts = 1 << 28;
  // Over more rows its sums are also more precise.
  static constexpr int64_t kMostRows = 1 << 12;

  // Torch finds the means that need an input in float64.
  bool is_slow_in_torch() const {
    return means_.owner && traits_of(layers_.back().kind).needs_input;
  }

  const Strided& next(float*& gradient) {
    require(outputs_.size() < given_.size(), "there are too few tensors");
    outputs_.push_back(&gradient);
    return given_[outputs_.size() - 1];
  }

  // The first row and the pitch, for the shape and strides that `sizes_` and `strides_` hold.
  template <class T>
  std::pair<const T*, int64_t> rows_of(const Strided& x, int64_t width) {
    const Operand<T> rows = batch_->operand(static_cast<const T*>(x.data), sizes_, strides_, width);
    require(rows.n_axes <= 1 && (rows.unit_stride == 1 || width == 1), "rows lie unevenly");
    return {rows.data, rows.n_axes ? rows.axes[0].stride : 0};
  }

  void take_state(const Strided& x, size_t l) {
    x.shape.copy_to(sizes_), x.strides.copy_to(strides_);
    require(sizes_.size() == shape_.size() + 1 && sizes_.back() > 0 &&
                std::equal(shape_.begin(), shape_.end(), sizes_.begin()),
            "a state is broadcast");
    const int64_t width = sizes_.back(), categories = layers_[l].categories;
    if (!categories) {
      const auto [first, pitch] = rows_of<float>(x, width);
      layers_[l].units = width, layers_[l].state = {first, pitch, 1};
      return;
    }
    std::tie(layers_[l].indices, layers_[l].index_pitch) = rows_of<int64_t>(x, width);
    layers_[l].units = width * categories;
  }

  // Makes a categorical layer's state a bit for each category, whose derivatives are the same.
  Buffer<float> mark(GradientLayer& layer) {
    const int64_t rows = batch_->rows(), units = layer.units, categories = layer.categories;
    Buffer<float> marks(rows * units);
    std::atomic<bool> good{true};
    runtime_.each(rows, kReadCost * rows * units, [&](int64_t r) {
      const int64_t* index = layer.indices + r * layer.index_pitch;
      std::fill_n(marks.at(r * units), units, 0.0f);
      for (int64_t first = 0; first < units; first += categories, ++index) {
        if (*index < 0 || *index >= categories) return void(good = false);
        *marks.at(r * units + first + *index) = 1;
      }
    });
    require(good, "an index is out of range");
    layer.state = {marks.at(0), units, 1};
    return marks;
  }

  void take_parameter(Differentiated& parameter, int64_t units) {
    const Strided& x = next(parameter.gradient);
    parameter.is_single = x.has_shape({}) || x.has_shape({1});
    require(parameter.is_single || x.has_shape({units}), "a parameter varies by row");
    parameter.value = {static_cast<const float*>(x.data), 0,
                       parameter.is_single ? 0 : x.strides[0]};
  }

  Strided grad_, means_;
  std::vector<Strided> given_;
  std::vector<bool> needed_;
  std::vector<GradientLayer> layers_;
  std::vector<float**> outputs_;  // for each tensor that has been taken
  double products_ = 0;
};

class OuterCall : Intake {
 public:
  explicit OuterCall(const RuntimeArguments& settings) : Intake(settings) {}

  // `given_factors` is a column.
  py::object sum(py::handle given_left, py::handle given_right, py::handle given_factors) {
    const Strided left(given_left, kFloat32), right(given_right, kFloat32);
    const Strided factors(given_factors, kFloat32);
    require(left.shape.size() == 2 && right.shape.size() == 2 && right.shape[0] == left.shape[0] &&
                factors.has_shape({left.shape[0], 1}),
            "the shapes do not fit");
    const OuterProducts terms = {left.shape[0], left.shape[1],  right.shape[1],
                                 left.matrix(), right.matrix(), factors.matrix()};
    like_ = py::reinterpret_borrow<py::object>(given_left);
    py::list results;
    float* out = add<float>(results, {terms.left_units, terms.right_units});
    bool done = false;
    run(results, [&] { done = sum_outer_products(terms, out, runtime_); });
    return done ? py::object(results[0]) : py::none();
  }
};

// Each returns None for what it does not suit.
inline void bind_gradients(py::module_& module) {
  using py::handle;
  module.def("energy_gradients", [](handle grad, handle means, handle tensors, handle codes,
                                    handle needed, const RuntimeArguments& settings) {
    return if_suited([&] {
      return GradientCall(grad, means, Items(tensors), Items(codes), Items(needed), settings)
          .gradients();
    });
  });
  module.def("sum_outer_products",
             [](handle left, handle right, handle factors, const RuntimeArguments& settings) {
               return if_suited([&] { return OuterCall(settings).sum(left, right, factors); });
             });
}

}  // namespace fastrbm::cpu
