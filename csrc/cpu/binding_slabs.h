// The Python module's class for a call on a spike-and-slab RBM.
#pragma once

#include "cpu/binding_intake.h"
#include "cpu/slabs.h"

namespace fastrbm::cpu {

class SlabCall : Intake {
 public:
  // `model` is a Slabs of fastrbm/_backends/slabs.py.
  SlabCall(py::handle model, const RuntimeArguments& settings) : Intake(settings) {
    const Items fields(model);
    require(fields.size() == 9, "expected the fields of a model");
    const py::handle weight = fields[2];
    visible_ = {fields[1], kFloat32}, weight_ = {weight, kFloat32};
    precision_ = {fields[3], kFloat32}, spike_bias_ = {fields[4], kFloat32};
    slab_mean_ = {fields[5], kFloat32}, modulation_ = optional(fields[6], kFloat32);
    clamp_ = optional(fields[7], kBool), beta_ = optional(fields[8], kFloat32);
    like_ = py::reinterpret_borrow<py::object>(weight);
    require(weight_.shape.size() == 2, "the weight is no matrix");
    const int64_t visibles = weight_.shape[0], hiddens = weight_.shape[1];
    require(std::min(visibles, hiddens) > 0 && std::max(visibles, hiddens) <= INT32_MAX,
            "bad number of units");
    require(!modulation_.owner || modulation_.has_shape({visibles, hiddens}),
            "the modulation has another shape");
    const Integers& shape = visible_.shape;
    require(shape.size() && shape[shape.size() - 1] == visibles, "the state has the wrong width");
    require(precision_.shape.size() < 2 && slab_mean_.shape.size() < 2, "a vector varies by row");
    set_batch(fields[0].cast<Batch::Sizes>());

    model_.rows = batch_->rows();
    model_.visible.units = visibles;
    model_.spike.units = model_.slab.units = hiddens;
    model_.weight = weight_.matrix(), model_.modulation = modulation_.matrix();
    bind(visible_, visibles, model_.visible.state);
    bind(clamp_, visibles, model_.visible.clamp);
    bind(precision_, visibles, model_.precision);
    bind(spike_bias_, hiddens, model_.spike.parameters[0]);
    bind(slab_mean_, hiddens, model_.slab.parameters[0]);
    bind(beta_, 1, model_.beta);
  }

  py::object gibbs(int64_t seed, int64_t offset, int64_t steps) {
    return run(new_state(), [&] {
      spike_slab_sweeps(model_, key(seed, offset), steps, nullptr, nullptr, runtime_);
    });
  }

  // The state, and then the change in the log-weights.
  py::object anneal(int64_t seed, int64_t offset, py::handle schedule) {
    const Strided betas = vector(schedule);
    py::list results = new_state();
    double* log_weights = add<double>(results, shape_, torch_.float64);
    return run(results, [&] {
      spike_slab_sweeps(model_, key(seed, offset), betas.shape[0] - 1,
                        static_cast<const float*>(betas.data), log_weights, runtime_);
    });
  }

 private:
  py::list new_state() {
    py::list state;
    for (Layer* layer : {&model_.visible, &model_.spike, &model_.slab}) {
      layer->out = add<float>(state, shape_of(layer->units));
    }
    return state;
  }

  Strided weight_, modulation_, visible_, clamp_, precision_, spike_bias_, slab_mean_, beta_;
  SlabModel model_ = {};
};

inline void bind_slabs(py::module_& module) {
  py::class_<SlabCall>(module, "SlabCall")
      .def(py::init<py::handle, const RuntimeArguments&>())
      .def("gibbs", &SlabCall::gibbs)
      .def("anneal", &SlabCall::anneal);
}

}  // namespace fastrbm::cpu
