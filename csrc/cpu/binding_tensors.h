// Reading and making torch's tensors through their Python interface, so that nothing of torch is
// linked. This takes a tenth of the time that describing them in Python does.
#pragma once

#include <pybind11/gil_safe_call_once.h>

#include "cpu/binding.h"

namespace fastrbm::cpu {

inline void require(bool fits, const char* rule) {
  if (!fits) throw std::invalid_argument(rule);
}

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// An attribute's name, hashed once.
class Name {
 public:
  explicit Name(const char* text) : name_(owned(PyUnicode_InternFromString(text))) {}
  py::object of(py::handle owner) const {
    return owned(PyObject_GetAttr(owner.ptr(), name_.ptr()));
  }
  template <class... Handles>
  py::object called_on(py::handle owner, const Handles&... arguments) const {
    PyObject* const all[] = {owner.ptr(), arguments.ptr()...};
    return owned(PyObject_VectorcallMethod(name_.ptr(), all, std::size(all), nullptr));
  }

 private:
  py::object name_;
};

// DLPack's DLTensor and DLPackExchangeAPI, whose layouts that standard fixes.
struct Described {
  char* data;
  int32_t device_type, device_index, ndim;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};
constexpr int32_t kOnCpu = 1;

struct Functions {
  uint32_t major_version, minor_version;
  const Functions* previous;
  void *allocate, *export_owned, *import_owned;
  int (*describe)(void* tensor, Described* result);
};

// Returns null unless the class offers version 1 of those functions.
inline const Functions* functions_of(py::handle tensor_class) {
  const py::object capsule = py::getattr(tensor_class, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* found = static_cast<const Functions*>(py::capsule(capsule).get_pointer());
  while (found && found->major_version != 1) found = found->previous;
  return found && found->describe ? found : nullptr;
}

struct Torch {
  py::object module = py::module_::import("torch");
  py::object tensor = module.attr("Tensor"), parameter = module.attr("nn").attr("Parameter");
  py::object float32 = module.attr("float32"), float64 = module.attr("float64");
  py::object int64 = module.attr("int64"), to_dlpack = module.attr("to_dlpack");
  const Functions* functions = functions_of(tensor);
  Name data_ptr{"data_ptr"}, dtype{"dtype"}, is_neg{"is_neg"};
  Name new_empty{"new_empty"}, kind{"kind"}, tensors{"tensors"}, scale{"scale"};
  Name categories{"categories"}, new_like{"new"};

  static const Torch& get() {
    PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Torch> storage;
    return storage.call_once_and_store_result([] { return Torch(); }).get_stored();
  }

  // A subclass may give any op a meaning of its own.
  bool is_exactly_tensor(py::handle x) const {
    const py::handle type = py::type::handle_of(x);
    return type.is(tensor) || type.is(parameter);
  }
};

// The items of a list or a tuple.
class Items {
 public:
  explicit Items(py::handle sequence) {
    require(PyList_Check(sequence.ptr()) || PyTuple_Check(sequence.ptr()), "expected a sequence");
    tuple_ = owned(PySequence_Tuple(sequence.ptr()));
  }
  size_t size() const { return PyTuple_GET_SIZE(tuple_.ptr()); }
  py::handle operator[](size_t i) const { return PyTuple_GET_ITEM(tuple_.ptr(), i); }

 private:
  py::object tuple_;
};

struct Type {
  uint8_t code, bits;
};
constexpr Type kInt64 = {0, 64}, kFloat32 = {2, 32}, kFloat64 = {2, 64}, kBool = {6, 8};

// A shape, or strides.
struct Integers {
  const int64_t* values = nullptr;
  size_t count = 0;

  size_t size() const { return count; }
  int64_t operator[](size_t i) const { return values[i]; }
  const Batch::Sizes& copy_to(Batch::Sizes& sizes) const {
    sizes.assign(values, values + count);
    return sizes;
  }
};

inline void* data_of(py::handle tensor) {
  return PyLong_AsVoidPtr(Torch::get().data_ptr.called_on(tensor).ptr());
}

// A CPU tensor, which this keeps alive.
struct Strided {
  py::object owner;
  const void* data = nullptr;  // null: absent, or empty
  Integers shape, strides;

  Strided() = default;
  Strided(py::handle tensor, Type type) {
    const Torch& torch = Torch::get();
    Described direct;
    const Described* x = &direct;
    if (torch.functions && torch.is_exactly_tensor(tensor)) {
      owner = py::reinterpret_borrow<py::object>(tensor);
      if (torch.functions->describe(tensor.ptr(), &direct) != 0) x = nullptr;
    } else {
      owner = owned(PyObject_CallOneArg(torch.to_dlpack.ptr(), tensor.ptr()));
      x = static_cast<const Described*>(PyCapsule_GetPointer(owner.ptr(), "dltensor"));
    }
    if (!x) throw py::error_already_set();
    require(x->device_type == kOnCpu && x->type_code == type.code && x->bits == type.bits &&
                (x->strides || x->ndim == 0),
            "a tensor has the wrong dtype or device");
    require(torch.is_neg.called_on(tensor).ptr() == Py_False, "a tensor is lazily negated");
    shape = {x->shape, size_t(x->ndim)}, strides = {x->strides, size_t(x->ndim)};
    require(x->data || std::count(x->shape, x->shape + x->ndim, 0), "a tensor has no memory");
    if (x->data) data = x->data + x->byte_offset;
  }

  bool has_shape(std::initializer_list<int64_t> sizes) const {
    return std::equal(sizes.begin(), sizes.end(), shape.values, shape.values + shape.count);
  }

  // Of floats with one or two axes, or absent. A vector is a row that repeats.
  Matrix matrix() const {
    if (!owner) return {};
    const bool flat = shape.size() == 1;
    return {static_cast<const float*>(data), flat ? 0 : strides[0], strides[!flat]};
  }
};

// A contiguous tensor on the device of `like`, and by default of its dtype.
inline py::object new_empty(py::handle like, Integers shape, py::handle dtype = {}) {
  const Torch& torch = Torch::get();
  // This older form skips a round through the dispatcher.
  if (shape.size() == 2 && !dtype)
    return torch.new_like.called_on(like, py::int_(shape[0]), py::int_(shape[1]));
  py::tuple sizes(shape.size());
  for (size_t i = 0; i < shape.size(); ++i)
    PyTuple_SET_ITEM(sizes.ptr(), i, py::int_(shape[i]).release().ptr());
  // Torch parses separate sizes in half the time of a tuple.
  if (!shape.size()) sizes = py::make_tuple(sizes);
  const py::object options = dtype ? py::object(py::dict(py::arg("dtype") = dtype)) : py::object();
  return owned(PyObject_Call(torch.new_empty.of(like).ptr(), sizes.ptr(), options.ptr()));
}

}  // namespace fastrbm::cpu
