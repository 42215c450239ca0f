// The Python module's functions for flows.
#pragma once

#include "cpu/binding.h"
#include "cpu/gated.h"
#include "cpu/masked.h"

namespace fastrbm::cpu {

// rows, inputs, outputs, x, weight, the two degrees, strict, activation
using MaskedArguments = std::tuple<int64_t, int64_t, int64_t, MatrixArguments, MatrixArguments,
                                   Address, Address, bool, int>;

inline MaskedLayer masked_layer_of(const MaskedArguments& layer) {
  const auto& [rows, inputs, outputs, x, weight, in_degrees, out_degrees, strict, activation] =
      layer;
  if (inputs > INT32_MAX) throw std::invalid_argument("too many inputs");
  return {rows,
          inputs,
          outputs,
          matrix_of(x),
          matrix_of(weight),
          pointer<int64_t>(in_degrees),
          pointer<int64_t>(out_degrees),
          strict,
          Activation(activation)};
}

// rows, columns, x, shift, logit, inverse
using GatedArguments =
    std::tuple<int64_t, int64_t, MatrixArguments, MatrixArguments, MatrixArguments, bool>;

inline GatedStep gated_step_of(const GatedArguments& step) {
  const auto& [rows, columns, x, shift, logit, inverse] = step;
  return {rows, columns, matrix_of(x), matrix_of(shift), matrix_of(logit), inverse};
}

// units, weight, bias, degrees
using MadeArguments = std::tuple<int64_t, MatrixArguments, MatrixArguments, Address>;

inline void bind_flows(py::module_& module) {
  module.def(
      "masked_linear",
      [](const MaskedArguments& layer, const MatrixArguments& bias, Address out,
         const RuntimeArguments& settings) {
        masked_linear(masked_layer_of(layer), matrix_of(bias), pointer(out), runtime_of(settings));
      },
      Unlocked());
  module.def(
      "masked_linear_gradients",
      [](const MaskedArguments& layer, const MatrixArguments& output, const MatrixArguments& grad,
         Address of_x, Address of_weight, Address of_bias, const RuntimeArguments& settings) {
        masked_linear_gradients(masked_layer_of(layer), matrix_of(output), matrix_of(grad),
                                {pointer(of_x), pointer(of_weight), pointer(of_bias)},
                                runtime_of(settings));
      },
      Unlocked());
  module.def(
      "gated_affine",
      [](const GatedArguments& step, Address y, Address log_det, const RuntimeArguments& settings) {
        gated_affine(gated_step_of(step), pointer(y), pointer(log_det), runtime_of(settings));
      },
      Unlocked());
  module.def(
      "gated_affine_gradients",
      [](const GatedArguments& step, const MatrixArguments& grad_y,
         const MatrixArguments& grad_log_det, Address of_x, Address of_shift, Address of_logit,
         const RuntimeArguments& settings) {
        gated_affine_gradients(gated_step_of(step),
                               {matrix_of(grad_y), matrix_of(grad_log_det), pointer(of_x),
                                pointer(of_shift), pointer(of_logit)},
                               runtime_of(settings));
      },
      Unlocked());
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
