// Handing a model to the engine, as the Python module does.
#pragma once

#include <cstring>
#include <vector>

#include "cpu/engine.h"
#include "cpu/operands.h"
#include "model.h"

namespace check {

namespace cpu = fastrbm::cpu;
using fastrbm::Key;

enum class Op { kGibbs, kAnneal, kTempered, kMeanField, kEnergy, kFreeEnergy };

inline const char* name_of(Op op) {
  const char* names[] = {"gibbs",      "anneal", "tempered_gibbs",
                         "mean_field", "energy", "free_energy"};
  return names[int(op)];
}

inline std::vector<Op> ops_for(const Model& model) {
  std::vector<Op> ops = {Op::kGibbs, Op::kAnneal, Op::kEnergy};
  if (model.layers.size() == 2) ops.push_back(Op::kFreeEnergy);
  // Tempering needs rungs, and these models are enough for mean field too.
  if (model.outer > 1) ops.insert(ops.end(), {Op::kTempered, Op::kMeanField});
  return ops;
}

// Tempering takes the outer axis as its rungs, and tries the odd pairs first.
constexpr int kParity = 1;
inline float beta_of(const Model& model, int64_t rung) {
  return float(rung) / float(model.outer - 1);
}

// Everything starts as NaN, so an element that the engine leaves out is noticed.
struct Result {
  std::vector<std::vector<float>> layers;  // (rows, units); empty where the op writes nothing
  std::vector<float> energies;
  std::vector<double> log_weights;
  std::vector<int64_t> accepted, headings, round_trips;
};

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && (a.empty() || !std::memcmp(&a[0], &b[0], sizeof(T) * a.size()));
}

inline bool same_bits(const Result& a, const Result& b) {
  for (size_t l = 0; l < a.layers.size(); ++l) {
    if (!same_bits(a.layers[l], b.layers[l])) return false;
  }
  return same_bits(a.energies, b.energies) && same_bits(a.log_weights, b.log_weights) &&
         a.accepted == b.accepted && a.headings == b.headings && a.round_trips == b.round_trips;
}

// Sampling takes a step between each two `betas`; only anneal uses more than their number.
inline Result call(Op op, const Model& model, const cpu::Runtime& runtime, Key key = {},
                   const std::vector<float>& betas = {0, 1}) {
  const bool sampling = op != Op::kEnergy && op != Op::kFreeEnergy;
  cpu::Batch batch({model.outer, model.inner});
  Result result;
  result.layers.resize(model.layers.size());
  std::vector<cpu::Layer> layers(model.layers.size());
  for (size_t l = 0; l < layers.size(); ++l) {
    const Layer& from = model.layers[l];
    cpu::Layer& to = layers[l];
    const auto bind = [&](auto& operand, const auto& array) {
      if (array.data)
        operand = batch.operand(array.data.get(), array.shape, array.strides, from.units);
    };
    to.kind = fastrbm::Kind(from.kind.number);
    to.units = from.units;
    for (int k = 0; k < from.kind.parameters; ++k) {
      bind(to.parameters[k], from.parameters[k]);
      if (op == Op::kAnneal || op == Op::kTempered) bind(to.base[k], from.base[k]);
    }
    bind(to.scale, from.scale);
    if (l % 2 == 0 || op == Op::kEnergy || (sampling && from.clamp.data))
      bind(to.state, from.state);
    if (sampling) bind(to.clamp, from.clamp);
    if (sampling || (op == Op::kFreeEnergy && l == 1)) {
      result.layers[l].assign(model.rows() * from.units, NAN);
      to.out = result.layers[l].data();
    }
  }
  std::vector<cpu::Weight> weights;
  for (const Array<float>& weight : model.weights) {
    weights.push_back({weight.data.get(), weight.strides[1], weight.strides[2]});
  }

  const cpu::Problem problem = {batch.rows(), int(layers.size()), layers.data(), weights.data()};
  const int64_t steps = int64_t(betas.size()) - 1;
  if (op == Op::kGibbs) {
    cpu::gibbs(problem, key, steps, runtime);
  } else if (op == Op::kAnneal) {
    result.log_weights.assign(model.rows(), NAN);
    cpu::anneal(problem, key, steps, betas.data(), result.log_weights.data(), runtime);
  } else if (op == Op::kTempered) {
    std::vector<float> ladder(model.outer);
    for (int64_t j = 0; j < model.outer; ++j) ladder[j] = beta_of(model, j);
    const std::vector<int64_t> unmarked(model.rows());
    result.accepted.assign(model.rows() - model.inner, -1);
    result.headings.assign(model.rows(), -1);
    result.round_trips.assign(model.inner, -1);
    cpu::tempered_gibbs(problem, key, steps,
                        {model.outer, ladder.data(), kParity, unmarked.data(),
                         result.accepted.data(), result.headings.data(), result.round_trips.data()},
                        runtime);
  } else if (op == Op::kMeanField) {
    cpu::mean_field(problem, steps, runtime);
  } else {
    result.energies.assign(model.rows(), NAN);
    (op == Op::kEnergy ? cpu::energy : cpu::free_energy)(problem, result.energies.data(), runtime);
  }
  return result;
}

}  // namespace check
