// The Python module's functions for flows.
#pragma once

#include "cpu/binding_intake.h"
#include "cpu/gated.h"
#include "cpu/masked.h"

namespace fastrbm::cpu {

// A masked layer on a matrix of rows, checked for all that could make the kernels unsafe.
class MaskedCall : Intake {
 public:
  // `own`: the arguments are a user's, as Intake describes.
  MaskedCall(bool own, py::handle x, py::handle weight, py::handle in_degrees,
             py::handle out_degrees, bool strict, int activation, const Runtime& runtime)
      : Intake(own, runtime),
        x_(checked(x, kFloat32)),
        weight_(checked(weight, kFloat32)),
        ins_(checked(in_degrees, kInt64)),
        outs_(checked(out_degrees, kInt64)) {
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
    const Strided bias = given_bias.is_none() ? Strided() : checked(given_bias, kFloat32);
    require(!bias.owner || bias.has_shape({layer_.outputs}), "the bias does not fit");
    py::list results;
    float* out = add<float>(results, {layer_.rows, layer_.outputs});
    run(results, [&] { masked_linear(layer_, bias.matrix(), out, runtime_); });
    return results[0];
  }

  // In x, the weight and the bias, with None for each that is not needed, and for any further one.
  py::object gradients(py::handle given_output, py::handle given_grad, const Items& needed) {
    const Strided grad = checked(given_grad, kFloat32);
    const Strided output =
        layer_.activation == Activation::kNone ? grad : checked(given_output, kFloat32);
    for (const Strided* y : {&output, &grad}) {
      require(y->has_shape({layer_.rows, layer_.outputs}), "a gradient does not fit");
    }
    require(needed.size() >= 3, "expected three flags");
    py::list results;
    const auto room = [&](py::handle flag, std::initializer_list<int64_t> shape) {
      const bool wanted = flag.cast<bool>();
      if (!wanted) results.append(py::none());
      return wanted ? add<float>(results, shape) : nullptr;
    };
    const MaskedGradients out = {room(needed[0], {layer_.rows, layer_.inputs}),
                                 room(needed[1], {layer_.outputs, layer_.inputs}),
                                 room(needed[2], {layer_.outputs})};
    for (size_t i = 3; i < needed.size(); ++i) results.append(py::none());
    return py::tuple(run(results, [&] {
      masked_linear_gradients(layer_, output.matrix(), grad.matrix(), out, runtime_);
    }));
  }

 private:
  Strided x_, weight_, ins_, outs_;
  MaskedLayer layer_ = {};
};

// A gated step on three matrices of one shape.
class GatedCall : Intake {
 public:
  GatedCall(bool own, py::handle x, py::handle shift, py::handle logit, bool inverse,
            const Runtime& runtime)
      : Intake(own, runtime),
        x_(checked(x, kFloat32)),
        shift_(checked(shift, kFloat32)),
        logit_(checked(logit, kFloat32)) {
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
    const Strided of_y = checked(grad_y, kFloat32), of_log_det = checked(grad_log_det, kFloat32);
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

// units, weight, bias, degrees
using MadeArguments = std::tuple<int64_t, MatrixArguments, MatrixArguments, Address>;

inline void bind_flows(py::module_& module) {
  using py::handle;
  // Each ends with the `way` of `either_way`.
  module.def("masked_linear", [](handle x, handle weight, handle bias, handle in_degrees,
                                 handle out_degrees, bool strict, int activation, handle way) {
    return either_way(way, [&](bool own, const Runtime& runtime) -> py::object {
      if (own && !is_cpu_float(weight)) return py::none();
      return MaskedCall(own, x, weight, in_degrees, out_degrees, strict, activation, runtime)
          .forward(bias);
    });
  });
  // `saved`: x, the weight, both degrees and the output, which only an activation needs.
  module.def("masked_linear_gradients", [](handle saved, handle grad, handle needed, bool strict,
                                           int activation, handle way) {
    return either_way(way, [&](bool own, const Runtime& runtime) {
      const Items given(saved);
      require(given.size() == 5, "expected five tensors");
      return MaskedCall(own, given[0], given[1], given[2], given[3], strict, activation, runtime)
          .gradients(given[4], grad, Items(needed));
    });
  });
  module.def("gated_affine", [](handle x, handle shift, handle logit, bool inverse, handle way) {
    return either_way(way, [&](bool own, const Runtime& runtime) -> py::object {
      if (own && !is_cpu_float(x)) return py::none();
      return GatedCall(own, x, shift, logit, inverse, runtime).forward();
    });
  });
  module.def("gated_affine_gradients", [](handle x, handle shift, handle logit, bool inverse,
                                          handle grad_y, handle grad_log_det, handle way) {
    return either_way(way, [&](bool own, const Runtime& runtime) -> py::object {
      if (own && !is_cpu_float(x)) return py::none();
      return GatedCall(own, x, shift, logit, inverse, runtime).gradients(grad_y, grad_log_det);
    });
  });
  module.def(
      "made_inverse",
      [](const MatrixArguments& y, int64_t rows, int64_t columns,
         const std::vector<MadeArguments>& network, int activation, Address x,
         const RuntimeArguments& settings) {
        std::vector<MadeLayer> layers;
        for (const auto& [units, weight, bias, degrees] : network) {
          layers.push_back({units, matrix_of(weight), matrix_of(bias), pointer<int64_t>(degrees)});
        }
        made_inverse(matrix_of(y), rows, columns, layers, Activation(activation), pointer(x),
                     runtime_of(settings));
      },
      Unlocked());
}

}  // namespace fastrbm::cpu
