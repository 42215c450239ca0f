// The Python module's functions for gradients from sparse bits.
#pragma once

#include "cpu/binding.h"
#include "cpu/outer.h"

namespace fastrbm::cpu {

// values, rows
using PhaseArguments = std::tuple<MatrixArguments, int64_t>;

inline Batched batched(const PhaseArguments& phase) {
  return {matrix_of(std::get<0>(phase)), std::get<1>(phase)};
}

inline void bind_outer(py::module_& module) {
  module.def(
      "sum_outer_products",
      [](int64_t rows, int64_t left_units, int64_t right_units, const MatrixArguments& left,
         const MatrixArguments& right, const MatrixArguments& factors, Address out,
         const RuntimeArguments& settings) {
        return sum_outer_products(
            {rows, left_units, right_units, matrix_of(left), matrix_of(right), matrix_of(factors)},
            pointer(out), runtime_of(settings));
      },
      Unlocked());
  module.def(
      "contrast",
      [](int64_t visibles, int64_t hiddens, const MatrixArguments& weight,
         const MatrixArguments& visible_bias, const MatrixArguments& hidden_bias,
         const PhaseArguments& data, const PhaseArguments& samples, const MatrixArguments& shares,
         const std::array<Address, 4>& out, const RuntimeArguments& settings) {
        return contrast({visibles,
                         hiddens,
                         matrix_of(weight),
                         matrix_of(visible_bias),
                         matrix_of(hidden_bias),
                         {batched(data), batched(samples)},
                         matrix_of(shares)},
                        {pointer(out[0]), pointer(out[1]), pointer(out[2]), pointer(out[3])},
                        runtime_of(settings));
      },
      Unlocked());
}

}  // namespace fastrbm::cpu
