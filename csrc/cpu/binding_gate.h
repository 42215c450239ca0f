// Whether a user's call may go straight to the kernels, and with which settings. Asking this in
// Python would take a tenth of a small call.
#pragma once

#include "cpu/binding_tensors.h"

namespace fastrbm::cpu {

class Gate {
 public:
  // Each of `watchers` returns a true value while torch has to see every op. `settings_of` gives a
  // backend's RuntimeArguments, or None unless it is this module's. `usual` is the backend where
  // none is forced, and `kinds` are a user's classes of layer, in the order of Kind.
  static void install(py::tuple watchers, py::object settings_of, py::object usual,
                      py::tuple kinds) {
    // It is never destroyed, as that would come after the interpreter's end.
    installed_ = new Gate(watchers, settings_of, usual, kinds);
  }

  static const Gate& get() {
    if (!installed_) throw std::logic_error("the gate is not installed");
    return *installed_;
  }

  // `forced` is a backend, or None. Returns nothing if the call must go through the op.
  std::optional<Runtime> runtime(py::handle forced) const {
    if (level_.of(forward_ad_).cast<int>() >= 0) return std::nullopt;
    for (size_t i = 0; i < watchers_.size(); ++i) {
      if (PyObject_IsTrue(owned(PyObject_CallNoArgs(watchers_[i].ptr())).ptr()))
        return std::nullopt;
    }
    if (forced.is_none()) {
      Runtime runtime = usual_;
      runtime.threads = owned(PyObject_CallNoArgs(count_threads_.ptr())).cast<int>();
      runtime.poll = SignalPoll();
      return runtime;
    }
    const py::object settings = settings_of_(forced);
    if (settings.is_none()) return std::nullopt;
    return runtime_of(settings.cast<RuntimeArguments>());
  }

  const py::tuple kinds;

 private:
  Gate(py::tuple watchers, py::object settings_of, py::object usual, py::tuple kinds)
      : kinds(kinds),
        watchers_(watchers),
        settings_of_(settings_of),
        usual_(runtime_of(settings_of(usual).cast<RuntimeArguments>())) {}

  static inline const Gate* installed_ = nullptr;
  Items watchers_;
  py::object settings_of_;
  Runtime usual_;
  py::object forward_ad_ = py::module_::import("torch.autograd.forward_ad");
  py::object count_threads_ = Torch::get().module.attr("get_num_threads");
  Name level_{"_current_level"};
};

// Returns take(runtime) for a user's own arguments. It returns None if they have to go through the
// op: as the gate says, or because `take` refuses them.
template <class Take>
py::object if_ordinary(py::handle forced, const Take& take) {
  const std::optional<Runtime> runtime = Gate::get().runtime(forced);
  try {
    if (runtime) return take(*runtime);
  } catch (const std::invalid_argument&) {
  } catch (const py::error_already_set& error) {
    // DLPack cannot describe a sparse, nested or meta tensor.
    if (!error.matches(PyExc_Exception)) throw;
  }
  return py::none();
}

// Returns take(own, runtime). `way` is RuntimeArguments from a backend, which has checked the call.
// Anything else is the `forced` of `if_ordinary`, and the arguments are a user's own.
template <class Take>
py::object either_way(py::handle way, const Take& take) {
  if (PyTuple_Check(way.ptr())) return take(false, runtime_of(way.cast<RuntimeArguments>()));
  return if_ordinary(way, [&](const Runtime& runtime) { return take(true, runtime); });
}

inline bool is_count(py::handle steps) {
  int overflow;
  return PyLong_CheckExact(steps.ptr()) && PyLong_AsLongLongAndOverflow(steps.ptr(), &overflow) > 0;
}

}  // namespace fastrbm::cpu
