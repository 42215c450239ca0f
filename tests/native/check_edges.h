// Input at the edge of what is defined, and beyond it.
#pragma once

#include "calls.h"
#include "check_runtime.h"
#include "report.h"

namespace check {

inline bool is_bad_value(Op op, const Model& model, const cpu::Runtime& runtime) {
  try {
    call(op, model, runtime, {}, {0.5f, 0.7f, 1});
  } catch (const cpu::BadValue&) {
    return true;
  }
  return false;
}

inline void bad_values_are_reported(Report& report, const cpu::Runtime& runtime) {
  // What a fault lies in, if it is no parameter. The weights are those above the layer.
  enum { kWeights = -1, kScale = -2, kState = -3 };
  const struct {
    const char* name;
    size_t layer;
    int operand;
    float value;
  } faults[] = {
      {"NaN weight", 0, kWeights, NAN},
      {"NaN weight between Bernoulli layers", 1, kWeights, NAN},
      {"NaN weight into dReLU units", 2, kWeights, NAN},
      {"NaN mean", 0, 0, NAN},
      {"NaN odd bias", 1, 0, NAN},
      {"NaN even bias", 2, 0, NAN},
      {"NaN bias of the positive side", 3, 0, NAN},
      {"NaN bias of the negative side", 4, 1, NAN},
      {"NaN scale", 1, kScale, NAN},
      {"NaN variance", 0, 1, NAN},
      {"zero variance", 0, 1, 0},
      {"negative variance", 0, 1, -1},
      {"infinite variance", 0, 1, INFINITY},
      {"zero precision of the positive side", 4, 2, 0},
      {"infinite precision of the negative side", 3, 3, INFINITY},
      {"NaN Gaussian state", 0, kState, NAN},
      {"infinite Gaussian state", 0, kState, INFINITY},
      {"infinite dReLU state", 4, kState, INFINITY},
      {"NaN Bernoulli state", 2, kState, NAN},
      {"Bernoulli state above 1", 2, kState, 1.5f},
  };
  const Recipe recipe = {"GBBDD", {65, 63, 66, 17, 3}, 5, 7, kScaled};
  for (const Op op : {Op::kGibbs, Op::kAnneal, Op::kTempered, Op::kMeanField}) {
    report.subject = name_of(op);
    report.expect(!is_bad_value(op, make_model(recipe), runtime), "a sound model is refused");
    for (const auto& fault : faults) {
      // In the last row and unit, which only the loops over remainders reach.
      const Model model = make_model(recipe);
      const Layer& layer = model.layers[fault.layer];
      const Array<float>& array = fault.operand == kWeights ? model.weights[fault.layer]
                                  : fault.operand == kScale ? layer.scale
                                  : fault.operand == kState ? layer.state
                                                            : layer.parameters[fault.operand];
      array.at(array.shape[0] * array.shape[1] - 1, array.shape[2] - 1) = fault.value;
      for (const int threads : {1, 2}) {
        report.expect(is_bad_value(op, model, with_threads(runtime, threads)),
                      "%s is accepted on %d threads", fault.name, threads);
      }
    }
  }
  const Model summed = make_model({"BD", {3, 65}, 1, 2});
  summed.layers[1].parameters[1].at(0, 64) = NAN;
  report.subject = name_of(Op::kFreeEnergy);
  report.expect(std::isnan(call(Op::kFreeEnergy, summed, runtime).energies[1]), "a NaN is lost");
  const Model model = make_model({"BG", {3, 65}, 1, 2});
  model.layers[1].parameters[1].at(0, 64) = 0;
  for (const Op op : ops_for(model)) {
    report.subject = name_of(op);
    report.expect(is_bad_value(op, model, runtime), "a zero variance in an odd layer is accepted");
  }
}

inline void infinite_biases_fix_their_units(Report& report, const cpu::Runtime& runtime) {
  const Model model = make_model({"BB", {65, 7}, 1, 33});
  for (const Layer& layer : model.layers) {
    for (int64_t i = 0; i < layer.units; ++i)
      layer.parameters[0].at(0, i) = i % 2 ? INFINITY : -INFINITY;
  }
  const Result result = call(Op::kGibbs, model, runtime);
  for (size_t l = 0; l < 2; ++l) {
    for (size_t i = 0; i < result.layers[l].size(); ++i) {
      report.expect(result.layers[l][i] == i % model.layers[l].units % 2,
                    "element %zu of layer %zu is %g", i, l, result.layers[l][i]);
    }
  }
}

// The outputs are null and the states empty, so any access faults.
inline void zero_rows_are_accepted(Report& report, const cpu::Runtime& runtime) {
  for (const int64_t outer : {0, 3}) {
    const Model model = make_model({"GB", {65, 3}, outer, 3 - outer, kScaled | kClamped});
    for (const Op op : ops_for(model)) {
      for (const int threads : {1, 2}) {
        report.expect(!is_bad_value(op, model, with_threads(runtime, threads)), "%s refuses them",
                      name_of(op));
      }
    }
  }
}

}  // namespace check
