// The Python module's class for a call on a layered model.
#pragma once

#include "cpu/binding_intake.h"
#include "cpu/engine.h"

namespace fastrbm::cpu {

// A model and its state, checked for all that could make the engine unsafe. Each method returns new
// tensors, or None if the engine met a bad value.
class Call : Intake {
 public:
  // `kinds` are the classes of a Bernoulli and of a Gaussian layer. `clamp` and `base` may be None.
  // So may `batch`: the arguments are then a user's own for a sweep, and must pass every check of
  // the op with nothing to convert. Throws std::invalid_argument.
  Call(py::handle kinds, py::handle batch, py::handle state, py::handle weights, py::handle layers,
       py::handle clamp, py::handle base, const RuntimeArguments& settings)
      : Intake(batch, settings) {
    const Items matrices(weights), states(state), units(layers), classes(kinds);
    const size_t count = matrices.size() + 1;
    const std::optional<Items> masks = optional_items(clamp), bases = optional_items(base);
    require(count > 1 && states.size() == count && units.size() == count && classes.size() == 2 &&
                (!masks || masks->size() == count) && (!bases || bases->size() == count),
            "there must be one weight between each two layers");
    like_ = py::reinterpret_borrow<py::object>(matrices[0]);
    layers_.resize(count);
    given_.resize(count);
    for (size_t l = 0; l + 1 < count; ++l) add_weight(l, matrices[l]);
    for (size_t l = 0; l < count; ++l) {
      Given& given = given_[l];
      layers_[l].kind = kind_of(units[l], classes);
      given.own = parameters(units[l], layers_[l].kind);
      if (!states[l].is_none()) given.state = tensor(states[l], kFloat32);
      if (masks && !(*masks)[l].is_none()) given.clamp = tensor((*masks)[l], kBool);
      const Integers& shape = given.state.shape;
      require(given.state.owner ? shape.size() && shape[shape.size() - 1] == layers_[l].units
                                : l % 2 && !given.clamp.owner,
              "a state is missing, or of the wrong width");
      if (!bases) continue;
      require(kind_of((*bases)[l], classes) == layers_[l].kind, "a base is of another kind");
      given.base = parameters((*bases)[l], layers_[l].kind);
      require(!given.base.scale.owner, "a base has a scale");
    }
    settle_batch(batch);
    for (size_t l = 0; l < count; ++l) bind(given_[l], layers_[l]);
    problem_ = {batch_->rows(), int(count), layers_.data(), weights_.data()};
  }

  py::object gibbs(int64_t seed, int64_t offset, int64_t steps) {
    return run(new_state(), [&] { cpu::gibbs(problem_, key(seed, offset), steps, runtime_); });
  }

  py::object mean_field(int64_t steps) {
    return run(new_state(), [&] { cpu::mean_field(problem_, steps, runtime_); });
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

  // The state, and then the accepted swaps, the headings and the round trips. `first_headings` may
  // be None. It also returns None if a user's own arguments do not fit the ladder.
  py::object tempered_gibbs(int64_t seed, int64_t offset, int64_t steps, py::handle rungs,
                            bool parity, py::handle first_headings) {
    const Strided betas = vector(rungs);
    const Strided headings = first_headings.is_none() ? Strided() : checked(first_headings, kInt64);
    const bool fits = !shape_.empty() && shape_[0] == betas.shape[0] &&
                      (!headings.owner || headings.shape.copy_to(sizes_) == shape_);
    if (unchecked_ && !(fits && is_alike_on_every_rung())) return py::none();
    require(fits, "the ladder does not fit the batch");
    Batch::Sizes pairs = shape_;
    --pairs[0];
    py::list results = new_state();
    const Ladder ladder = {shape_[0],
                           static_cast<const float*>(betas.data),
                           parity,
                           static_cast<const int64_t*>(headings.data),
                           add<int64_t>(results, pairs, torch_.int64),
                           add<int64_t>(results, shape_, torch_.int64),
                           add<int64_t>(results, {shape_.begin() + 1, shape_.end()}, torch_.int64)};
    return run(results,
               [&] { cpu::tempered_gibbs(problem_, key(seed, offset), steps, ladder, runtime_); });
  }

  py::object energy() {
    for (const Given& given : given_) require(bool(given.state.owner), "a state is missing");
    py::list results;
    float* energies = add<float>(results, shape_);
    return run(results, [&] { cpu::energy(problem_, energies, runtime_); });
  }

  // The free energies, and then the hidden means or else an empty tensor.
  py::object free_energy(bool with_means) {
    require(layers_.size() == 2, "a free energy is of two layers");
    py::list results;
    float* energies = add<float>(results, shape_);
    float* means = add<float>(results, with_means ? shape_of(layers_[1].units) : Batch::Sizes{0});
    layers_[1].out = with_means ? means : nullptr;
    return run(results, [&] { cpu::free_energy(problem_, energies, runtime_); });
  }

 private:
  struct Parameters {
    Strided location, variance, scale;
  };
  struct Given {
    Strided state, clamp;
    Parameters own, base;
  };

  static std::optional<Items> optional_items(py::handle sequence) {
    return sequence.is_none() ? std::nullopt : std::optional(Items(sequence));
  }

  static Kind kind_of(py::handle layer, const Items& classes) {
    const py::handle type = py::type::handle_of(layer);
    require(type.is(classes[0]) || type.is(classes[1]), "a layer is of no known kind");
    return type.is(classes[0]) ? Kind::kBernoulli : Kind::kGaussian;
  }

  bool is_alike_on_every_rung() const {
    for (const Given& given : given_) {
      for (const Strided* x : {&given.clamp, &given.own.location, &given.own.variance,
                               &given.own.scale, &given.base.location, &given.base.variance}) {
        if (x->shape.size() > shape_.size() && x->shape[0] != 1) return false;
      }
    }
    return true;
  }

  void add_weight(size_t l, py::handle x) {
    const Strided& weight = matrices_.emplace_back(checked(x, kFloat32));
    require(weight.shape.size() == 2 && (l == 0 || weight.shape[0] == layers_[l].units),
            "the shapes of the weights do not follow on from each other");
    for (const int side : {0, 1}) {
      const int64_t units = layers_[l + side].units = weight.shape[side];
      require(units > 0 && units <= INT32_MAX, "bad number of units");
    }
    weights_.push_back(
        {static_cast<const float*>(weight.data), weight.strides[0], weight.strides[1]});
  }

  Parameters parameters(py::handle layer, Kind kind) {
    Parameters found;
    found.location = parameter((kind == Kind::kGaussian ? torch_.mean : torch_.bias).of(layer));
    if (kind == Kind::kGaussian) found.variance = parameter(torch_.variance.of(layer));
    if (py::object scale = torch_.scale.of(layer); !scale.is_none()) found.scale = parameter(scale);
    return found;
  }

  using Intake::bind;
  void bind(const Given& given, Layer& layer) {
    bind(given.state, layer.units, layer.state);
    bind(given.clamp, layer.units, layer.clamp);
    bind(given.own.location, layer.units, layer.location);
    bind(given.own.variance, layer.units, layer.variance);
    bind(given.own.scale, layer.units, layer.scale);
    bind(given.base.location, layer.units, layer.base_location);
    bind(given.base.variance, layer.units, layer.base_variance);
  }

  py::list new_state() {
    py::list state;
    for (Layer& layer : layers_) layer.out = add<float>(state, shape_of(layer.units));
    return state;
  }

  std::vector<Strided> matrices_;
  std::vector<Given> given_;
  std::vector<Layer> layers_;
  std::vector<Weight> weights_;
  Problem problem_ = {};
};

// Returns the call for a user's own arguments, or null if they need the op's checks.
inline std::unique_ptr<Call> ordinary_call(py::handle kinds, py::handle state, py::handle weights,
                                           py::handle layers, py::handle clamp, py::handle base,
                                           const RuntimeArguments& settings) {
  return if_ordinary<std::unique_ptr<Call>>(nullptr, [&]() -> std::unique_ptr<Call> {
    const Items matrices(weights);
    if (!matrices.size() || !is_cpu_float(matrices[0])) return nullptr;
    return std::make_unique<Call>(kinds, py::none(), state, weights, layers, clamp, base, settings);
  });
}

inline void bind_layers(py::module_& module) {
  using py::handle;
  py::class_<Call>(module, "Call")
      .def(py::init<handle, handle, handle, handle, handle, handle, handle,
                    const RuntimeArguments&>())
      .def("gibbs", &Call::gibbs)
      .def("anneal", &Call::anneal)
      .def("tempered_gibbs", &Call::tempered_gibbs)
      .def("mean_field", &Call::mean_field)
      .def("energy", &Call::energy)
      .def("free_energy", &Call::free_energy);
  module.def("ordinary_call", ordinary_call);
}

}  // namespace fastrbm::cpu
