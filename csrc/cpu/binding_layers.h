// The Python module's class for a call on a layered model.
#pragma once

#include "cpu/binding_intake.h"
#include "cpu/engine.h"

namespace fastrbm::cpu {

// A model and its state, checked for all that could make the engine unsafe. Each method returns new
// tensors, or None if the engine met a bad value.
class Call : Intake {
 public:
  // `base` may be empty.
  Call(Batch::Sizes batch, py::handle state, py::handle weights, py::handle layers,
       py::handle clamp, py::handle base, const RuntimeArguments& settings)
      : Intake(settings) {
    const Items matrices(weights), states(state), units(layers), masks(clamp), bases(base);
    const size_t count = matrices.size() + 1;
    require(count > 1 && states.size() == count && units.size() == count && masks.size() == count &&
                (!bases.size() || bases.size() == count),
            "there must be one weight between each two layers");
    like_ = py::reinterpret_borrow<py::object>(matrices[0]);
    layers_.resize(count);
    given_.resize(count);
    for (size_t l = 0; l + 1 < count; ++l) add_weight(l, matrices[l]);
    for (size_t l = 0; l < count; ++l) {
      Given& given = given_[l];
      given.own = unit_of(units[l]);
      layers_[l].kind = given.own.kind;
      layers_[l].categories = categories_of(units[l], layers_[l]);
      const bool indexed = layers_[l].kind == Kind::kCategorical &&
                           (states[l].is_none() || torch_.dtype.of(states[l]).is(torch_.int64));
      given.width = indexed ? layers_[l].sites() : layers_[l].units;
      given.state = optional(states[l], indexed ? kInt64 : kFloat32);
      given.clamp = optional(masks[l], kBool);
      const Integers& shape = given.state.shape;
      require(given.state.owner ? shape.size() && shape[shape.size() - 1] == given.width
                                : l % 2 && !given.clamp.owner,
              "a state is missing, or of the wrong width");
      if (!bases.size()) continue;
      given.base = unit_of(bases[l]);
      require(given.base.kind == given.own.kind && !given.base.scale.owner &&
                  categories_of(bases[l], layers_[l]) == layers_[l].categories,
              "a base does not fit");
    }
    set_batch(std::move(batch));
    for (size_t l = 0; l < count; ++l) bind(given_[l], layers_[l]);
    problem_ = {batch_->rows(), int(count), layers_.data(), weights_.data()};
  }

  py::object gibbs(int64_t seed, int64_t offset, int64_t steps) {
    return run(new_state(), [&] { cpu::gibbs(problem_, key(seed, offset), steps, runtime_); });
  }

  py::object mean_field(int64_t steps) {
    for (const Layer& layer : layers_) require(!layer.indices.data, "mean field takes no indices");
    return run(new_state(true), [&] { cpu::mean_field(problem_, steps, runtime_); });
  }

  // The state, and then the change in the log-weights.
  py::object anneal(int64_t seed, int64_t offset, py::handle schedule) {
    const Strided betas = vector(schedule);
    py::list results = new_state();
    double* log_weights = add<double>(results, shape_, torch_.float64);
    return run(results, [&] {
      cpu::anneal(problem_, key(seed, offset), betas.shape[0] - 1,
                  static_cast<const float*>(betas.data), log_weights, runtime_);
    });
  }

  // The state, and then the accepted swaps, the headings and the round trips.
  py::object tempered_gibbs(int64_t seed, int64_t offset, int64_t steps, py::handle rungs,
                            bool parity, py::handle first_headings) {
    const Strided betas = vector(rungs);
    const Strided headings(first_headings, kInt64);
    require(
        !shape_.empty() && shape_[0] == betas.shape[0] && headings.shape.copy_to(sizes_) == shape_,
        "the ladder does not fit the batch");
    Batch::Sizes pairs = shape_;
    --pairs[0];
    py::list results = new_state();
    const Ladder ladder = {
        shape_[0],
        static_cast<const float*>(betas.data),
        parity,
        static_cast<const int64_t*>(headings.data),
        add<int64_t>(results, pairs, torch_.int64),
        add<int64_t>(results, shape_, torch_.int64),
        add<int64_t>(results, Integers{shape_.data() + 1, shape_.size() - 1}, torch_.int64)};
    return run(results,
               [&] { cpu::tempered_gibbs(problem_, key(seed, offset), steps, ladder, runtime_); });
  }

  py::object energy() {
    for (const Given& given : given_) require(bool(given.state.owner), "a state is missing");
    require_indices();
    py::list results;
    float* energies = add<float>(results, shape_);
    return run(results, [&] { cpu::energy(problem_, energies, runtime_); });
  }

  // The free energies, and then the hidden means or else an empty tensor.
  py::object free_energy(bool with_means) {
    require(layers_.size() == 2, "a free energy is of two layers");
    require_indices();
    py::list results;
    float* energies = add<float>(results, shape_);
    if (with_means) layers_[1].out = add<float>(results, shape_of(layers_[1].units));
    if (!with_means) add<float>(results, {0});
    return run(results, [&] { cpu::free_energy(problem_, energies, runtime_); });
  }

 private:
  struct Given {
    Strided state, clamp;
    Unit own, base;
    int64_t width;  // of the state and the clamp
  };

  void require_indices() const {
    for (const Layer& layer : layers_)
      require(layer.kind != Kind::kCategorical || layer.has_indices(), "expected indices");
  }

  void add_weight(size_t l, py::handle x) {
    const Strided& weight = matrices_.emplace_back(x, kFloat32);
    require(weight.shape.size() == 2 && (l == 0 || weight.shape[0] == layers_[l].units),
            "the shapes of the weights do not follow on from each other");
    for (const int side : {0, 1}) {
      const int64_t units = layers_[l + side].units = weight.shape[side];
      require(units > 0 && units <= INT32_MAX, "bad number of units");
    }
    weights_.push_back(
        {static_cast<const float*>(weight.data), weight.strides[0], weight.strides[1]});
  }

  int64_t categories_of(py::handle given, const Layer& layer) const {
    if (layer.kind != Kind::kCategorical) return 1;
    const int64_t categories = torch_.categories.of(given).cast<int64_t>();
    require(categories > 1 && layer.units % categories == 0, "bad number of categories");
    return categories;
  }

  using Intake::bind;
  void bind(const Given& given, Layer& layer) {
    given.width == layer.units ? bind(given.state, given.width, layer.state)
                               : bind(given.state, given.width, layer.indices);
    bind(given.clamp, given.width, layer.clamp);
    bind(given.own.scale, layer.units, layer.scale);
    for (int k = 0; k < kMostParameters; ++k) {
      bind(given.own.parameters[k], layer.units, layer.parameters[k]);
      bind(given.base.parameters[k], layer.units, layer.base[k]);
    }
  }

  py::list new_state(bool of_means = false) {
    if (!of_means) require_indices();
    py::list state;
    for (Layer& layer : layers_) {
      if (layer.kind == Kind::kCategorical && !of_means) {
        layer.out_indices = add<int64_t>(state, shape_of(layer.sites()), torch_.int64);
      } else {
        layer.out = add<float>(state, shape_of(layer.units));
      }
    }
    return state;
  }

  std::vector<Strided> matrices_;
  std::vector<Given> given_;
  std::vector<Layer> layers_;
  std::vector<Weight> weights_;
  Problem problem_ = {};
};

inline void bind_layers(py::module_& module) {
  using py::handle;
  py::class_<Call>(module, "Call")
      .def(
          py::init<Batch::Sizes, handle, handle, handle, handle, handle, const RuntimeArguments&>())
      .def("gibbs", &Call::gibbs)
      .def("anneal", &Call::anneal)
      .def("tempered_gibbs", &Call::tempered_gibbs)
      .def("mean_field", &Call::mean_field)
      .def("energy", &Call::energy)
      .def("free_energy", &Call::free_energy);
}

}  // namespace fastrbm::cpu
