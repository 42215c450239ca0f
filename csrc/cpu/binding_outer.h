// The Python module's functions for contrasts, steps down them, and gradients from sparse bits.
#pragma once

#include "cpu/binding_intake.h"
#include "cpu/deep_descent.h"
#include "cpu/gaussian_contrast.h"
#include "cpu/gaussian_descent.h"
#include "cpu/outer.h"

namespace fastrbm::cpu {

// The rows of both phases and an RBM, as a user gives them.
class ContrastCall : Intake {
 public:
  ContrastCall(py::handle data, py::handle samples, py::handle parameters, const Runtime& runtime)
      : Intake(true, runtime) {
    const Items model(parameters);
    require(model.size() == 3, "expected a weight and two biases");
    for (const py::handle x : {model[0], model[1], model[2], data, samples})
      given_.push_back(checked(x, kFloat32));
    like_ = py::reinterpret_borrow<py::object>(data);
    for (const int i : {0, 3, 4})
      require(given_[i].shape.size() == 2 && given_[i].data && given_[i].shape[0],
              "expected a matrix with rows");
    const int64_t visibles = given_[0].shape[0], hiddens = given_[0].shape[1];
    require(given_[1].has_shape({visibles}) && given_[2].has_shape({hiddens}) && hiddens > 0 &&
                given_[3].shape[1] == visibles && given_[4].shape[1] == visibles,
            "the shapes do not fit");
    job_ = {visibles,
            hiddens,
            given_[0].matrix(),
            given_[1].matrix(),
            given_[2].matrix(),
            {{given_[3].matrix(), given_[3].shape[0]}, {given_[4].matrix(), given_[4].shape[0]}},
            {}};
  }

  // The energies, the three gradients and the sum of the energies times their shares. None if the
  // kernel declines.
  py::object contrast(py::handle given_shares) {
    py::list results;
    const Contrasted out = begin(given_shares, results);
    bool done;
    run(results, [&] { done = cpu::contrast(job_, out, runtime_); });
    if (!done) return py::none();
    *add<float>(results, Integers{}) = loss_of(out);
    return std::move(results);
  }

  // The same, with the log-variance's gradient, the data's, and their hidden means before the sum.
  // It also declines a sum that is not finite.
  py::object contrast_gaussian(py::handle given_shares, py::handle given_log_variance) {
    if (!is_tiny(job_)) return py::none();
    const Strided log_variance = checked(given_log_variance, kFloat32);
    require(log_variance.has_shape({job_.visibles}), "the variances do not fit");
    py::list results;
    const int64_t rows = job_.phases[0].rows;
    const GaussianContrasted out = {
        begin(given_shares, results), add<float>(results, {job_.visibles}),
        add<float>(results, {rows, job_.visibles}), add<float>(results, {rows, job_.hiddens})};
    run(results, [&] { cpu::contrast_gaussian(job_, log_variance.matrix(), out); });
    if (!std::isfinite(*add<float>(results, Integers{}) = loss_of(out))) return py::none();
    return std::move(results);
  }

  // `log_variance` is None if it stays.
  bool descend_gaussian(py::handle precision, py::handle log_variance, float rate) {
    const auto of_visibles = [&](py::handle x) {
      const Strided& own = given_.emplace_back(checked(x, kFloat32));
      require(own.has_shape({job_.visibles}) && own.strides[0] == 1, "expected a plain vector");
      return const_cast<float*>(own.matrix().data);
    };
    job_.precision = of_visibles(precision);
    float* moved = log_variance.is_none() ? nullptr : of_visibles(log_variance);
    const py::gil_scoped_release unlocked;
    return cpu::descend_gaussian(job_, moved, rate, runtime_);
  }

  bool descend(float rate) {
    const py::gil_scoped_release unlocked;
    return cpu::descend(job_, rate, runtime_);
  }

 private:
  // Takes the shares, and makes room for the energies and the three gradients.
  Contrasted begin(py::handle given_shares, py::list& results) {
    const Strided& shares = given_.emplace_back(checked(given_shares, kFloat32));
    require(shares.has_shape({job_.rows()}), "each row needs a share");
    job_.shares = shares.matrix();
    return {add<float>(results, {job_.rows()}), add<float>(results, {job_.visibles, job_.hiddens}),
            add<float>(results, {job_.visibles}), add<float>(results, {job_.hiddens})};
  }

  float loss_of(const Contrasted& out) const {
    double loss = 0;
    for (int64_t row = 0; row < job_.rows(); ++row)
      loss += double(out.energies[row]) * job_.shares(0, row);
    return loss;
  }

  std::vector<Strided> given_;
  Contrast job_ = {};
};

// The even layers of both phases, the rows' shares, and the weights and then the biases of a stack.
class DeepCall : Intake {
 public:
  DeepCall(const Items& data, const Items& samples, py::handle shares, const Items& model,
           const Runtime& runtime)
      : Intake(true, runtime) {
    const size_t depth = (model.size() + 1) / 2;
    require(depth > 1 && model.size() % 2 && data.size() == (depth + 1) / 2 &&
                samples.size() == data.size(),
            "the layers do not fit");
    job_.layers.resize(depth);
    for (size_t l = depth; l-- > 0;) {
      DeepLayer& layer = job_.layers[l];
      const Strided& bias = kept(model[depth - 1 + l], 1);
      layer.units = bias.shape[0], layer.bias = contiguous(bias);
      if (l + 1 < depth) {
        const Strided& weight = kept(model[l], 2);
        require(weight.has_shape({layer.units, job_.layers[l + 1].units}), "a weight does not fit");
        layer.weight = contiguous(weight);
      }
      for (int phase = 0; l % 2 == 0 && phase < 2; ++phase) {
        const Strided& rows = kept((phase ? samples : data)[l / 2], 2);
        if (!job_.rows[phase]) job_.rows[phase] = rows.shape[0];
        require(rows.has_shape({job_.rows[phase], layer.units}), "the rows do not fit");
        layer.phases[phase] = rows.matrix();
      }
    }
    const Strided& given = kept(shares, 1);
    require(given.has_shape({job_.rows[0] + job_.rows[1]}), "each row needs a share");
    job_.shares = given.matrix();
  }

  bool descend(float rate) const {
    const py::gil_scoped_release unlocked;
    return is_contiguous_ && descend_deep(job_, rate, runtime_);
  }

 private:
  const Strided& kept(py::handle x, size_t axes) {
    const Strided& own = given_.emplace_front(checked(x, kFloat32));
    require(own.shape.size() == axes && own.shape[0] && own.shape[axes - 1], "a shape is wrong");
    return own;
  }

  float* contiguous(const Strided& x) {
    const int64_t columns = x.shape[x.shape.size() - 1];
    const Matrix own = x.matrix();
    is_contiguous_ &= own.across == 1 && (x.shape.size() == 1 || own.down == columns);
    return const_cast<float*>(own.data);
  }

  std::forward_list<Strided> given_;
  DeepContrast job_ = {};
  bool is_contiguous_ = true;
};

inline void bind_outer(py::module_& module) {
  module.def(
      "sum_outer_products",
      [](int64_t rows, int64_t left_units, int64_t right_units, const MatrixArguments& left,
         const MatrixArguments& right, const MatrixArguments& factors, Address out,
         const RuntimeArguments& settings) {
        return sum_outer_products(
            {rows, left_units, right_units, matrix_of(left), matrix_of(right), matrix_of(factors)},
            pointer(out), runtime_of(settings));
      },
      Unlocked());
  using py::handle;
  module.def("contrast",
             [](handle data, handle samples, handle parameters, handle shares, handle forced) {
               return if_ordinary(forced, [&](const Runtime& runtime) {
                 return ContrastCall(data, samples, parameters, runtime).contrast(shares);
               });
             });
  module.def("contrast_gaussian", [](handle data, handle samples, handle parameters, handle shares,
                                     handle log_variance, handle forced) {
    return if_ordinary(forced, [&](const Runtime& runtime) {
      return ContrastCall(data, samples, parameters, runtime)
          .contrast_gaussian(shares, log_variance);
    });
  });
  module.def("descend_gaussian",
             [](handle data, handle samples, handle parameters, handle precision,
                handle log_variance, float rate, handle forced) {
               return if_ordinary(forced, [&](const Runtime& runtime) {
                 return py::bool_(ContrastCall(data, samples, parameters, runtime)
                                      .descend_gaussian(precision, log_variance, rate));
               });
             });
  module.def("descend_deep", [](handle data, handle samples, handle shares, handle parameters,
                                float rate, handle forced) {
    return if_ordinary(forced, [&](const Runtime& runtime) {
      const DeepCall call{Items(data), Items(samples), shares, Items(parameters), runtime};
      return py::bool_(call.descend(rate));
    });
  });
  module.def("descend", [](handle data, handle samples, handle parameters, float rate, int threads,
                           handle forced) {
    return if_ordinary(forced, [&](Runtime runtime) {
      if (threads > 0) runtime.threads = threads;
      return py::bool_(ContrastCall(data, samples, parameters, runtime).descend(rate));
    });
  });
}

}  // namespace fastrbm::cpu
