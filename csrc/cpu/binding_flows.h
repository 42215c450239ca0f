// The Python module's functions for flows.
#pragma once

#include <array>

#include "cpu/binding_intake.h"
#include "cpu/gated.h"
#include "cpu/masked.h"

namespace fastrbm::cpu {

// A masked layer on a matrix of rows, checked for all that could make the kernels unsafe.
class MaskedCall : Intake {
 public:
  MaskedCall(py::handle x, py::handle weight, py::handle in_degrees, py::handle out_degrees,
             bool strict, int activation, const RuntimeArguments& settings)
      : Intake(settings),
        x_(x, kFloat32),
        weight_(weight, kFloat32),
        ins_(in_degrees, kInt64),
        outs_(out_degrees, kInt64) {
    like_ = py::reinterpret_borrow<py::object>(weight);
    require(x_.shape.size() == 2 && outs_.shape.size() == 1, "expected a matrix of rows");
    const int64_t rows = x_.shape[0], inputs = x_.shape[1], outputs = outs_.shape[0];
    require(weight_.has_shape({outputs, inputs}) && ins_.has_shape({inputs}) && inputs <= INT32_MAX,
            "the shapes do not fit");
    require((inputs < 2 || ins_.strides[0] == 1) && (outputs < 2 || outs_.strides[0] == 1),
            "degrees must be contiguous");
    layer_ = {rows,
              inputs,
              outputs,
              x_.matrix(),
              weight_.matrix(),
              static_cast<const int64_t*>(ins_.data),
              static_cast<const int64_t*>(outs_.data),
              strict,
              Activation(activation)};
  }

  py::object forward(py::handle given_bias) {
    const Strided bias = optional(given_bias, kFloat32);
    require(!bias.owner || bias.has_shape({layer_.outputs}), "the bias does not fit");
    py::list results;
    float* out = add<float>(results, {layer_.rows, layer_.outputs});
    run(results, [&] { masked_linear(layer_, bias.matrix(), out, runtime_); });
    return results[0];
  }

  // Those that are needed of the gradients in x, the weight and the bias.
  py::object gradients(py::handle given_output, py::handle given_grad, std::array<bool, 3> needed) {
    const Strided grad(given_grad, kFloat32), output(given_output, kFloat32);
    for (const Strided* y : {&output, &grad}) {
      require(y->has_shape({layer_.rows, layer_.outputs}), "a gradient does not fit");
    }
    py::list results;
    const auto room = [&](bool wanted, std::initializer_list<int64_t> shape) {
      return wanted ? add<float>(results, shape) : nullptr;
    };
    const MaskedGradients out = {room(needed[0], {layer_.rows, layer_.inputs}),
                                 room(needed[1], {layer_.outputs, layer_.inputs}),
                                 room(needed[2], {layer_.outputs})};
    return run(results, [&] {
      masked_linear_gradients(layer_, output.matrix(), grad.matrix(), out, runtime_);
    });
  }

 private:
  Strided x_, weight_, ins_, outs_;
  MaskedLayer layer_ = {};
};

// A gated step on three matrices of one shape.
class GatedCall : Intake {
 public:
  GatedCall(py::handle x, py::handle shift, py::handle logit, bool inverse,
            const RuntimeArguments& settings)
      : Intake(settings), x_(x, kFloat32), shift_(shift, kFloat32), logit_(logit, kFloat32) {
    like_ = py::reinterpret_borrow<py::object>(x);
    require(x_.shape.size() == 2, "expected a matrix of rows");
    const int64_t rows = x_.shape[0], columns = x_.shape[1];
    require(shift_.has_shape({rows, columns}) && logit_.has_shape({rows, columns}),
            "the shapes do not fit");
    step_ = {rows, columns, x_.matrix(), shift_.matrix(), logit_.matrix(), inverse};
  }

  // y and the log-determinants.
  py::object forward() {
    py::list results;
    float* y = add<float>(results, {step_.rows, step_.columns});
    float* log_det = add<float>(results, {step_.rows});
    return py::tuple(run(results, [&] { gated_affine(step_, y, log_det, runtime_); }));
  }

  // In x, the shift and the logit.
  py::object gradients(py::handle grad_y, py::handle grad_log_det) {
    const Strided of_y(grad_y, kFloat32), of_log_det(grad_log_det, kFloat32);
    require(of_y.has_shape({step_.rows, step_.columns}) && of_log_det.has_shape({step_.rows}),
            "a gradient does not fit");
    py::list results;
    const auto room = [&] { return add<float>(results, {step_.rows, step_.columns}); };
    const GatedGradients out = {of_y.matrix(), of_log_det.matrix(), room(), room(), room()};
    return run(results, [&] { gated_affine_gradients(step_, out, runtime_); });
  }

 private:
  Strided x_, shift_, logit_;
  GatedStep step_ = {};
};

// The rows to invert, and a MADE with the degrees of its hidden layers.
class InverseCall : Intake {
 public:
  InverseCall(py::handle y, py::handle given_weights, py::handle given_biases,
              py::handle given_degrees, py::handle held, const RuntimeArguments& settings)
      : Intake(settings),
        y_(y, kFloat32),
        held_(held.is_none() ? Strided() : Strided(held, kFloat32)) {
    like_ = py::reinterpret_borrow<py::object>(y);
    const Items weights(given_weights), biases(given_biases), degrees(given_degrees);
    require(y_.shape.size() == 2 && weights.size() == degrees.size() + 1 &&
                biases.size() == weights.size(),
            "the lists do not fit");
    require(held.is_none() || held_.has_shape({y_.shape[0], y_.shape[1]}), "the shapes do not fit");
    for (size_t l = 0; l < weights.size(); ++l) {
      const bool hidden = l < degrees.size();
      const Strided weight(weights[l], kFloat32), bias(biases[l], kFloat32);
      const Strided own = hidden ? Strided(degrees[l], kInt64) : Strided();
      require(!hidden || (own.shape.size() == 1 && (own.shape[0] < 2 || own.strides[0] == 1)),
              "degrees must be a contiguous vector");
      const int64_t units = hidden ? own.shape[0] : 2 * y_.shape[1];
      require(weight.has_shape({units, l ? layers_.back().units : y_.shape[1]}) &&
                  bias.has_shape({units}),
              "the shapes do not fit");
      layers_.push_back(
          {units, weight.matrix(), bias.matrix(), static_cast<const int64_t*>(own.data)});
      kept_.insert(kept_.end(), {weight.owner, bias.owner, own.owner});
    }
  }

  py::object invert(int activation) {
    py::list results;
    float* x = add<float>(results, y_.shape);
    run(results, [&] {
      made_inverse(y_.matrix(), held_.matrix(), y_.shape[0], y_.shape[1], layers_,
                   Activation(activation), x, runtime_);
    });
    return results[0];
  }

 private:
  Strided y_, held_;
  std::vector<MadeLayer> layers_;
  std::vector<py::object> kept_;
};

inline void bind_flows(py::module_& module) {
  using py::handle;
  using Settings = const RuntimeArguments&;
  py::class_<MaskedCall>(module, "MaskedCall")
      .def(py::init<handle, handle, handle, handle, bool, int, Settings>())
      .def("forward", &MaskedCall::forward)
      .def("gradients", &MaskedCall::gradients);
  py::class_<GatedCall>(module, "GatedCall")
      .def(py::init<handle, handle, handle, bool, Settings>())
      .def("forward", &GatedCall::forward)
      .def("gradients", &GatedCall::gradients);
  py::class_<InverseCall>(module, "InverseCall")
      .def(py::init<handle, handle, handle, handle, handle, Settings>())
      .def("invert", &InverseCall::invert);
}

}  // namespace fastrbm::cpu
