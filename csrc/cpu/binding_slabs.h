// The Python module's function for the spike-and-slab RBM.
#pragma once

#include "cpu/binding.h"
#include "cpu/slabs.h"

namespace fastrbm::cpu {

// visible units, hidden units, weight, modulation, visible, clamp, precision, spike bias, slab
// mean, beta
using SlabArguments = std::tuple<int64_t, int64_t, MatrixArguments, MatrixArguments, Tensor, Tensor,
                                 Tensor, Tensor, Tensor, Tensor>;

inline SlabModel slab_model_of(Batch& batch, const SlabArguments& arguments) {
  const auto& [visibles, hiddens, weight, modulation, visible, clamp, precision, spike_bias,
               slab_mean, beta] = arguments;
  if (std::min(visibles, hiddens) < 1 || std::max(visibles, hiddens) > INT32_MAX) {
    throw std::invalid_argument("bad number of units");
  }
  SlabModel model = {};
  model.rows = batch.rows();
  model.visible.units = visibles;
  model.visible.state = operand_of(batch, visible, visibles);
  model.visible.clamp = operand_of<uint8_t>(batch, clamp, visibles);
  model.spike.units = model.slab.units = hiddens;
  model.spike.location = operand_of(batch, spike_bias, hiddens);
  model.slab.location = operand_of(batch, slab_mean, hiddens);
  model.precision = operand_of(batch, precision, visibles);
  model.weight = matrix_of(weight);
  model.modulation = matrix_of(modulation);
  model.beta = operand_of(batch, beta, 1);
  return model;
}

inline void bind_slabs(py::module_& module) {
  module.def(
      "spike_slab_sweeps",
      [](Batch::Sizes shape, const SlabArguments& arguments, Address visible, Address spike,
         Address slab, int64_t seed, int64_t offset, int64_t steps, Address betas,
         Address log_weights, const RuntimeArguments& settings) {
        Batch batch(std::move(shape));
        SlabModel model = slab_model_of(batch, arguments);
        model.visible.out = pointer(visible);
        model.spike.out = pointer(spike);
        model.slab.out = pointer(slab);
        spike_slab_sweeps(model, {uint64_t(seed), uint64_t(offset)}, steps, pointer(betas),
                          pointer<double>(log_weights), runtime_of(settings));
      },
      Unlocked());
}

}  // namespace fastrbm::cpu
