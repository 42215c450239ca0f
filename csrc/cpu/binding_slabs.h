// The Python module's class for a call on a spike-and-slab RBM.
#pragma once

#include "cpu/binding_intake.h"
#include "cpu/slabs.h"

namespace fastrbm::cpu {

class SlabCall : Intake {
 public:
  // `units` has the attributes of an ops.SpikeSlab. `beta` is None, a float or a column.
  SlabCall(py::handle batch, py::handle visible, py::handle weight, py::handle units,
           py::handle clamp, py::object beta, const Runtime& runtime)
      : Intake(batch.is_none(), runtime), weight_(checked(weight, kFloat32)) {
    like_ = py::reinterpret_borrow<py::object>(weight);
    require(weight_.shape.size() == 2, "the weight is no matrix");
    const int64_t visibles = weight_.shape[0], hiddens = weight_.shape[1];
    require(std::min(visibles, hiddens) > 0 && std::max(visibles, hiddens) <= INT32_MAX,
            "bad number of units");
    if (const py::object x = torch_.modulation.of(units); !x.is_none()) {
      modulation_ = checked(x, kFloat32);
      require(modulation_.has_shape({visibles, hiddens}), "the modulation has another shape");
    }
    visible_ = tensor(visible, kFloat32);
    precision_ = parameter(torch_.precision.of(units));
    spike_bias_ = parameter(torch_.spike_bias.of(units));
    slab_mean_ = parameter(torch_.slab_mean.of(units));
    if (!clamp.is_none()) clamp_ = tensor(clamp, kBool);
    if (!beta.is_none()) beta_ = parameter(beta);
    const Integers& shape = visible_.shape;
    require(shape.size() && shape[shape.size() - 1] == visibles, "the state has the wrong width");
    require(precision_.shape.size() < 2 && slab_mean_.shape.size() < 2, "a vector varies by row");
    settle_batch(batch);

    model_.rows = batch_->rows();
    model_.visible.units = visibles;
    model_.spike.units = model_.slab.units = hiddens;
    model_.weight = weight_.matrix(), model_.modulation = modulation_.matrix();
    bind(visible_, visibles, model_.visible.state);
    bind(clamp_, visibles, model_.visible.clamp);
    bind(precision_, visibles, model_.precision);
    bind(spike_bias_, hiddens, model_.spike.location);
    bind(slab_mean_, hiddens, model_.slab.location);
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
  using py::handle;
  py::class_<SlabCall>(module, "SlabCall")
      .def(py::init([](handle batch, handle visible, handle weight, handle units, handle clamp,
                       py::object beta, const RuntimeArguments& settings) {
        return new SlabCall(batch, visible, weight, units, clamp, beta, runtime_of(settings));
      }))
      .def("gibbs", &SlabCall::gibbs)
      .def("anneal", &SlabCall::anneal);
  module.def("ordinary_slab_call", [](handle steps, handle visible, handle weight, handle units,
                                      handle clamp, py::object beta, handle forced) {
    return if_ordinary(forced, [&](const Runtime& runtime) -> py::object {
      if (!is_count(steps) || !is_cpu_float(weight)) return py::none();
      return py::cast(
          std::make_unique<SlabCall>(py::none(), visible, weight, units, clamp, beta, runtime));
    });
  });
}

}  // namespace fastrbm::cpu
