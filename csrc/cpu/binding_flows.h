// The Python module's functions for flows.
#pragma once

#include "cpu/binding.h"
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
}

}  // namespace fastrbm::cpu
