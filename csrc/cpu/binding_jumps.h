// The Python module's function for an RBM's jumps between modes.
#pragma once

#include <forward_list>

#include "cpu/binding_intake.h"
#include "cpu/jumps.h"

namespace fastrbm::cpu {

class JumpCall : Intake {
 public:
  // `layers` are the visibles and a Bernoulli layer, with vectors for their parameters.
  JumpCall(py::handle weight, py::handle layers, const RuntimeArguments& settings)
      : Intake(settings) {
    const Items units(layers);
    Restricted& model = job_.model;
    require(units.size() == 2, "expected two layers");
    visible_ = unit_of(units[0]), hidden_ = unit_of(units[1]);
    model.kind = visible_.kind;
    const bool real = model.kind == Kind::kGaussian;
    require((real || traits_of(model.kind).storage == Storage::kBit) &&
                hidden_.kind == Kind::kBernoulli,
            "a layer is of another kind");
    like_ = py::reinterpret_borrow<py::object>(weight);
    const Strided& matrix = keep(weight);
    require(matrix.shape.size() == 2 && matrix.data && matrix.shape[1] <= INT32_MAX,
            "expected a matrix");
    model.visibles = matrix.shape[0], model.hiddens = matrix.shape[1];
    model.weight = matrix.matrix();
    const auto row = [&](const Strided& x, int64_t size) {
      require(x.has_shape({size}), "expected a vector");
      return x.matrix();
    };
    model.location = row(visible_.parameters[0], model.visibles);
    model.hidden_bias = row(hidden_.parameters[0], model.hiddens);
    if (real) model.variance = row(visible_.parameters[1], model.visibles);
    if (real) model.scale = row(visible_.scale, model.visibles);
    require(!hidden_.scale.owner && (real || !visible_.scale.owner),
            "a discrete layer has a scale");
  }

  // The number of scouts, their flips, their rate of restarts, and the size of the pool.
  using Settings = std::tuple<int64_t, int64_t, double, int64_t>;

  // The chains' hidden states, and the scouts.
  py::object jump(py::handle data, py::handle chains, py::handle scouts, const Settings& settings,
                  int64_t seed, int64_t offset) {
    std::tie(job_.n_scouts, job_.flips, job_.restart_rate, job_.pool) = settings;
    require(job_.n_scouts > 0 && job_.flips > 0 && job_.pool > 0, "a count is zero");
    job_.data = rows(data, job_.data_rows), job_.chains = rows(chains, job_.chain_rows);
    const int64_t size = job_.model.hiddens;
    if (!scouts.is_none()) {
      const Strided& x = keep(scouts, kFloat64);
      require(x.has_shape({job_.n_scouts, size}) && x.strides[0] == size &&
                  (size == 1 || x.strides[1] == 1),
              "the scouts do not fit");
      job_.scouts = static_cast<const double*>(x.data);
    }
    py::list results;
    float* hidden = add<float>(results, {job_.chain_rows, size});
    double* climbed = add<double>(results, Batch::Sizes{job_.n_scouts, size}, torch_.float64);
    return run(results, [&] { cpu::jump(job_, key(seed, offset), hidden, climbed, runtime_); });
  }

 private:
  const Strided& keep(py::handle x, Type type = kFloat32) { return given_.emplace_front(x, type); }

  Matrix rows(py::handle given, int64_t& count) {
    const Strided& x = keep(given);
    require(x.shape.size() == 2 && x.data && x.shape[1] == job_.model.visibles,
            "expected rows of visibles");
    count = x.shape[0];
    return x.matrix();
  }

  std::forward_list<Strided> given_;
  Unit visible_, hidden_;
  Jump job_ = {};
};

inline void bind_jumps(py::module_& module) {
  using py::handle;
  module.def("jump", [](handle weight, handle layers, handle data, handle chains, handle scouts,
                        JumpCall::Settings settings, int64_t seed, int64_t offset,
                        const RuntimeArguments& runtime) {
    return if_suited([&] {
      return JumpCall(weight, layers, runtime).jump(data, chains, scouts, settings, seed, offset);
    });
  });
}

}  // namespace fastrbm::cpu
