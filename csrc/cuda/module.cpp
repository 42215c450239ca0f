// The Python module fastrbm._cuda. It links nothing of torch: tensors arrive as addresses and
// strides, from an adapter that has checked their dtype, device and shape and keeps them alive.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "cuda/inverse.h"
#include "cuda/plan.h"
#include "cuda/site_plan.h"

namespace py = pybind11;

namespace fastrbm::cuda {
namespace {

using Address = uintptr_t;
// data, unit stride, row stride, period, outer stride
using Tensor = std::tuple<Address, int64_t, int64_t, uint32_t, int64_t>;
// state, held, scale; its own parameters, and those of any base; its kind; its held ends
using Layers = std::vector<std::tuple<std::array<Tensor, 3>, std::vector<Tensor>, int, Address>>;
// the indices that it starts from, and the weights from below and from above
using SiteLayers = std::vector<std::tuple<Tensor, Address, Address>>;
using Matrices = std::vector<std::tuple<Address, int64_t, int64_t>>;
// from, to, words in a row, bytes in a word
using Copies = std::vector<std::tuple<Address, Address, int64_t, int>>;
// weight, bias, and the degrees of the units below, or 0 for the columns
using MadeLayers = std::vector<std::tuple<Tensor, Tensor, Address>>;

template <class T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class T>
Operand<T> operand(const Tensor& tensor) {
  const auto& [data, unit_stride, row_stride, period, outer_stride] = tensor;
  return {pointer<const T>(data), unit_stride, row_stride, outer_stride, period};
}

template <class AnyPlan>
Problem planned(const AnyPlan& plan, size_t n_layers) {
  if (!plan.fits) throw std::runtime_error("the problem does not fit the device");
  if (n_layers != size_t(plan.problem.n_layers)) {
    throw std::invalid_argument("the layers are not those of the plan");
  }
  return plan.problem;
}

Problem with_weights(Problem problem, const Matrices& matrices, Address packed) {
  problem.weights = pointer<Fragment>(packed);
  for (int i = 0; i + 1 < problem.n_layers; ++i) {
    const auto& [data, lower_stride, upper_stride] = matrices.at(i);
    problem.matrices[i] = {pointer<const float>(data), lower_stride, upper_stride};
  }
  return problem;
}

// Whether there are kernels for layers of these kinds, and room for their parameters.
bool takes(const std::vector<int>& kinds, bool with_bases) {
  int wanted = 0;
  for (const int kind : kinds) {
    const int count = traits_of(Kind(kind)).parameters;
    if (count == 0) return false;
    wanted += with_bases ? 2 * count : count;
  }
  return wanted <= kParameterRoom;
}

Problem with_layers(Problem problem, const Layers& layers, const std::vector<Address>& outputs,
                    Address faults, Address sums) {
  problem.faults = pointer<int>(faults);
  problem.sums = pointer<double>(sums);
  int used = 0;
  for (int i = 0; i < problem.n_layers; ++i) {
    const auto& [tensors, parameters, kind, held_ends] = layers.at(i);
    const auto& [state, held, scale] = tensors;
    const Traits traits = traits_of(Kind(kind));
    const int count = int(parameters.size());
    if (count == 0 || (count != traits.parameters && count != 2 * traits.parameters) ||
        used + count > kParameterRoom) {
      throw std::invalid_argument("a layer's parameters do not fit its kind, or the launch");
    }
    if (problem.scope != Scope::kAny && !is_light(Kind(kind))) {
      throw std::invalid_argument("the layers are not those of the plan");
    }
    Layer& layer = problem.layers[i];
    layer.kind = Kind(kind);
    layer.takes_normals = traits.noise == Noise::kNormal;
    layer.gap = layer.kind == Kind::kSpin ? 2 : 1;
    layer.state = operand<float>(state);
    layer.held = operand<uint8_t>(held);
    layer.held_ends = pointer<const int64_t>(held_ends);
    layer.scale = operand<float>(scale);
    layer.out = pointer<float>(outputs.at(i));
    layer.first_parameter = int16_t(used);
    for (const Tensor& tensor : parameters) problem.parameters[used++] = operand<float>(tensor);
    layer.first_of_base = int16_t(used - traits.parameters);
    const auto is_shared = [&](int place) {
      return problem.parameters[place].row_stride == 0 && problem.parameters[place].period == 0;
    };
    const bool has_one_pair = problem.table_lines == kStepLines + 2;
    if (has_one_pair && !(is_shared(layer.first_parameter) && is_shared(layer.first_of_base))) {
      throw std::invalid_argument("the plan is for rows that share their biases");
    }
  }
  return problem;
}

Problem with_tensors(const Plan& plan, const Matrices& matrices, Address packed,
                     const Layers& layers, const std::vector<Address>& outputs, Address faults,
                     Address sums) {
  const Problem problem = with_weights(planned(plan, layers.size()), matrices, packed);
  return with_layers(problem, layers, outputs, faults, sums);
}

Ladder ladder_of(const std::array<Address, 10>& tensors, int64_t rounds, int64_t first_turn,
                 int turns) {
  const auto& [key, parity, headings, betas, accepted, new_headings, round_trips, slots, carried,
               kept] = tensors;
  return {rounds,
          first_turn,
          turns,
          pointer<const int64_t>(key),
          pointer<const int64_t>(parity),
          pointer<const int64_t>(headings),
          pointer<const float>(betas),
          pointer<int64_t>(accepted),
          pointer<int64_t>(new_headings),
          pointer<int64_t>(round_trips),
          pointer<uint32_t>(slots),
          pointer<int64_t>(carried),
          pointer<float>(kept)};
}

// A call makes `rounds` steps in all. Without tempering, the ladder's tensors are all null.
void sweep_with_sites(const SitePlan& plan, Address stream, Address scratch, const Layers& layers,
                      const SiteLayers& site_layers, const std::vector<Address>& outputs,
                      Address faults, Address sums, Address key, Address betas,
                      const std::array<Address, 10>& ladder, int64_t rounds, int64_t first_step,
                      int steps) {
  const Problem problem = with_layers(planned(plan, layers.size()), layers, outputs, faults, sums);
  Sites sites = plan.sites;
  sites.scratch = pointer<Quad<float>>(scratch);
  sites.finishes = first_step + steps == rounds;
  for (int i = 0; i < problem.n_layers; ++i) {
    const auto& [indices, from_below, from_above] = site_layers.at(i);
    SiteLayer& layer = sites.layers[i];
    layer.indices = operand<int64_t>(indices);
    layer.weights[0] = pointer<const float>(from_below);
    layer.weights[1] = pointer<const float>(from_above);
  }
  sweep_sites(
      plan, problem, sites,
      {first_step, steps, pointer<const int64_t>(key), pointer<const float>(betas), nullptr},
      ladder_of(ladder, rounds, first_step, steps), pointer<void>(stream));
}

void exchange_rows(int device, Address stream, int pairs, int chains, Address log_ratio,
                   Address parity, Address key, Address swapped, Address faults,
                   const Copies& copies) {
  const Swaps swaps = {pairs,
                       chains,
                       pointer<const double>(log_ratio),
                       pointer<const int64_t>(parity),
                       pointer<const int64_t>(key),
                       pointer<bool>(swapped),
                       pointer<int>(faults)};
  std::vector<Rows> tensors;
  for (const auto& [from, to, words, word_bytes] : copies) {
    tensors.push_back({pointer<const void>(from), pointer<void>(to), words, word_bytes});
  }
  exchange(device, swaps, tensors, pointer<void>(stream));
}

void invert_rows(const InversePlan& plan, Address stream, const Tensor& y, const Tensor& held,
                 const MadeLayers& layers, Address x, int activation) {
  if (!plan.fits) throw std::runtime_error("the network does not fit the device");
  if (layers.size() != size_t(plan.made.n_layers)) {
    throw std::invalid_argument("the layers are not those of the plan");
  }
  Made made = plan.made;
  made.activation = Activation(activation);
  made.y = operand<float>(y);
  made.held = operand<float>(held);
  made.x = pointer<float>(x);
  for (int i = 0; i < made.n_layers; ++i) {
    const auto& [weight, bias, degrees] = layers[i];
    made.layers[i].weight = operand<float>(weight);
    made.layers[i].bias = operand<float>(bias);
    made.layers[i].degrees = pointer<const int64_t>(degrees);
  }
  invert(plan, made, pointer<void>(stream));
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.attr("DEVICE_TYPE") = device_type();
  module.def("check_device", check_device);

  // A launch blocks when the stream's queue is full.
  const auto unlocked = py::call_guard<py::gil_scoped_release>();
  module.def("exchange", exchange_rows, unlocked);
  module.def(
      "gather_rows",
      [](int device, Address stream, int64_t rows, int64_t columns, Address out, int sites,
         int categories, Address indices, const Tensor& weight) {
        gather_rows(device,
                    {rows, columns, pointer<float>(out), sites, categories,
                     pointer<const int64_t>(indices), operand<float>(weight)},
                    pointer<void>(stream));
      },
      unlocked);
  py::class_<InversePlan>(module, "InversePlan", py::module_local())
      .def(py::init<int, int, const std::vector<int>&>())
      .def_readonly("fits", &InversePlan::fits)
      .def("invert", invert_rows, unlocked);
  py::class_<SitePlan>(module, "SitePlan", py::module_local())
      .def(py::init<int, int, const std::vector<int>&, const std::vector<int>&,
                    const std::vector<int>&, int, bool>())
      .def_readonly("fits", &SitePlan::fits)
      .def_readonly("scratch_values", &SitePlan::scratch_values)
      .def_property_readonly("parts", [](const SitePlan& plan) { return plan.sites.strands; })
      .def("sweep", sweep_with_sites, unlocked);
  module.attr("MOST_LAYERS") = kMostLayers;
  module.def("takes", takes);
  module.attr("MOST_GROUPS") = kMostGroups;
  module.def("score_parts",
             [](const std::vector<int>& sizes) { return score_parts(outline(1, sizes)); });
  module.def(
      "score",
      [](int device, int rows, const std::vector<int>& sizes, const std::vector<int>& kinds,
         Address stream, const Matrices& matrices, const Layers& layers,
         const std::vector<Address>& outputs, Address faults, Address sums, Address out) {
        Problem problem = with_weights(outline(rows, sizes), matrices, 0);
        problem.scope = scope_of(kinds);
        score(device, with_layers(problem, layers, outputs, faults, sums), pointer<float>(out),
              pointer<void>(stream));
      },
      unlocked);
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init<int, int, const std::vector<int>&, const std::vector<int>&,
                    const std::vector<bool>&, int, bool, bool, int, int, int, bool>())
      .def_readonly("fits", &Plan::fits)
      .def_readonly("is_busy", &Plan::is_busy)
      .def_readonly("has_room", &Plan::has_room)
      .def_readonly("holds_weights", &Plan::holds_weights)
      .def_readonly("packed_bytes", &Plan::packed_bytes)
      .def_readonly("kept_values", &Plan::kept_values)
      .def_property_readonly("parts",
                             [](const Plan& plan) { return plan.problem.team * plan.warps; })
      .def(
          "pack",
          [](const Plan& plan, Address stream, const Matrices& matrices, Address packed) {
            pack(plan, with_weights(planned(plan, matrices.size() + 1), matrices, packed),
                 pointer<void>(stream));
          },
          unlocked)
      .def(
          "sweep",
          [](const Plan& plan, Address stream, const Matrices& matrices, Address packed,
             const Layers& layers, const std::vector<Address>& outputs, Address faults,
             int64_t first_step, int steps, Address key, Address betas, Address sums,
             Address kept) {
            sweep(plan, with_tensors(plan, matrices, packed, layers, outputs, faults, sums),
                  {first_step, steps, pointer<const int64_t>(key), pointer<const float>(betas),
                   pointer<float>(kept)},
                  pointer<void>(stream));
          },
          unlocked)
      .def(
          "temper",
          [](const Plan& plan, Address stream, const Matrices& matrices, Address packed,
             const Layers& layers, const std::vector<Address>& outputs, Address faults,
             Address sums, const std::array<Address, 10>& tensors, int64_t rounds,
             int64_t first_turn, int turns) {
            temper(plan, with_tensors(plan, matrices, packed, layers, outputs, faults, sums),
                   ladder_of(tensors, rounds, first_turn, turns), pointer<void>(stream));
          },
          unlocked);
}

}  // namespace fastrbm::cuda
