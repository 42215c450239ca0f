// The Python module fastrbm._cpu. It links nothing of torch: tensors arrive as an address, a shape
// and strides, from an adapter that has checked their dtype and device and keeps them alive.
#include "cpu/binding.h"
#include "cpu/binding_flows.h"
#include "cpu/binding_slabs.h"
#include "cpu/engine.h"

namespace fastrbm::cpu {
namespace {

// kind, units, state, clamp, location, variance, scale, base location, base variance, out
using LayerArguments =
    std::tuple<int, int64_t, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Address>;
// from, to, bytes to a row
using CargoArguments = std::tuple<Address, Address, int64_t>;

class Call {
 public:
  Call(Batch::Sizes batch, const std::vector<LayerArguments>& layers,
       const std::vector<MatrixArguments>& weights, const RuntimeArguments& settings)
      : runtime(runtime_of(settings)), batch_(std::move(batch)) {
    if (layers.size() < 2 || weights.size() + 1 != layers.size()) {
      throw std::invalid_argument("there must be one weight between each two layers");
    }
    for (const auto& [kind, units, state, clamp, location, variance, scale, base_location,
                      base_variance, out] : layers) {
      if (units < 1 || units > INT32_MAX) throw std::invalid_argument("bad number of units");
      layers_.push_back({Kind(kind), units, operand<float>(state, units),
                         operand<uint8_t>(clamp, units), operand<float>(location, units),
                         operand<float>(variance, units), operand<float>(scale, units),
                         operand<float>(base_location, units), operand<float>(base_variance, units),
                         reinterpret_cast<float*>(out)});
    }
    for (const auto& [data, lower_stride, upper_stride] : weights) {
      weights_.push_back({reinterpret_cast<const float*>(data), lower_stride, upper_stride});
    }
    problem = {batch_.rows(), int(layers_.size()), layers_.data(), weights_.data()};
  }

  Problem problem = {};
  Runtime runtime;

 private:
  template <class T>
  Operand<T> operand(const Tensor& tensor, int64_t units) {
    return operand_of<T>(batch_, tensor, units);
  }

  Batch batch_;
  std::vector<Layer> layers_;
  std::vector<Weight> weights_;
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  py::register_exception<BadValue>(module, "BadValue", PyExc_ValueError);

  module.def("instruction_sets", [] {
    py::dict supported;
    for (const InstructionSet& set : instruction_sets()) supported[set.name] = set.supported;
    return supported;
  });

  bind_flows(module);
  bind_slabs(module);

  const Unlocked unlocked;
  module.def(
      "replica_exchange",
      [](const std::vector<CargoArguments>& tensors, int64_t seed, int64_t offset, int64_t rungs,
         int64_t chains, bool parity, Address log_ratio, Address swapped,
         const RuntimeArguments& settings) {
        std::vector<Cargo> cargo;
        for (const auto& [from, to, row_bytes] : tensors) {
          cargo.push_back(
              {reinterpret_cast<const char*>(from), reinterpret_cast<char*>(to), row_bytes});
        }
        replica_exchange({rungs, chains, parity, reinterpret_cast<const double*>(log_ratio),
                          reinterpret_cast<uint8_t*>(swapped)},
                         cargo, {uint64_t(seed), uint64_t(offset)}, runtime_of(settings));
      },
      unlocked);

  py::class_<Call>(module, "Call")
      .def(py::init<Batch::Sizes, const std::vector<LayerArguments>&,
                    const std::vector<MatrixArguments>&, const RuntimeArguments&>())
      .def(
          "gibbs",
          [](const Call& call, int64_t seed, int64_t offset, int64_t steps) {
            gibbs(call.problem, {uint64_t(seed), uint64_t(offset)}, steps, call.runtime);
          },
          unlocked)
      .def(
          "anneal",
          [](const Call& call, int64_t seed, int64_t offset, int64_t steps, Address betas,
             Address log_weights) {
            anneal(call.problem, {uint64_t(seed), uint64_t(offset)}, steps,
                   reinterpret_cast<const float*>(betas), reinterpret_cast<double*>(log_weights),
                   call.runtime);
          },
          unlocked)
      .def(
          "tempered_gibbs",
          [](const Call& call, int64_t seed, int64_t offset, int64_t steps, int64_t rungs,
             Address betas, bool parity, Address headings, Address accepted, Address final_headings,
             Address round_trips) {
            const auto tally = [](Address address) { return reinterpret_cast<int64_t*>(address); };
            tempered_gibbs(call.problem, {uint64_t(seed), uint64_t(offset)}, steps,
                           {rungs, reinterpret_cast<const float*>(betas), parity, tally(headings),
                            tally(accepted), tally(final_headings), tally(round_trips)},
                           call.runtime);
          },
          unlocked)
      .def(
          "mean_field",
          [](const Call& call, int64_t steps) { mean_field(call.problem, steps, call.runtime); },
          unlocked)
      .def(
          "energy",
          [](const Call& call, Address energies) {
            energy(call.problem, reinterpret_cast<float*>(energies), call.runtime);
          },
          unlocked)
      .def(
          "free_energy",
          [](const Call& call, Address energies) {
            free_energy(call.problem, reinterpret_cast<float*>(energies), call.runtime);
          },
          unlocked);
}

}  // namespace fastrbm::cpu
