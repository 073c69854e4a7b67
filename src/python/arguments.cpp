#include "python/arguments.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace fusenorm::python {
namespace {

// These live as long as the process, as PyTorch does.
const DLPackExchangeAPI* exchange = nullptr;
PyObject* tensor_type = nullptr;
PyObject* get_num_threads = nullptr;

[[noreturn]] void wrong_type(const char* expected) {
  PyErr_Format(PyExc_TypeError, "expected %s", expected);
  throw PythonError{};
}

DType dtype_of(DLDataType type) {
  if (type.code == kDLFloat && type.bits == 32) return DType::float32;
  if (type.code == kDLFloat && type.bits == 16) return DType::float16;
  if (type.code == kDLBfloat && type.bits == 16) return DType::bfloat16;
  if (type.code == kDLFloat8_e4m3fn) return DType::float8_e4m3;
  if (type.code == kDLFloat8_e5m2) return DType::float8_e5m2;
  wrong_type("a tensor of float32, float16, bfloat16 or FP8");
}

void* data_of(const DLTensor& tensor) {
  return tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset;
}

}  // namespace

void connect_to_torch() {
  PyObject* torch = checked(PyImport_ImportModule("torch"));
  tensor_type = checked(PyObject_GetAttrString(torch, "Tensor"));
  get_num_threads = checked(PyObject_GetAttrString(torch, "get_num_threads"));
  PyObject* capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__");
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      capsule == nullptr ? nullptr : PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (exchange == nullptr || exchange->dltensor_from_py_object_no_sync == nullptr) {
    PyErr_SetString(PyExc_ImportError, "fusenorm needs PyTorch 2.11 or later");
    throw PythonError{};
  }
}

PyObject* Arguments::next() {
  if (done()) wrong_type("more arguments");
  return *next_++;
}

bool Arguments::skip_none() {
  if (done() || *next_ != Py_None) return false;
  ++next_;
  return true;
}

DLTensor Arguments::tensor() {
  PyObject* object = next();
  if (!PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type))) {
    wrong_type("a tensor");
  }
  DLTensor tensor{};
  if (exchange->dltensor_from_py_object_no_sync(object, &tensor) != 0) throw PythonError{};
  // Pinned memory is the CPU's.
  if (tensor.device.device_type == kDLCUDAHost) tensor.device = {kDLCPU, 0};
  const DLDevice first = device_.value_or(tensor.device);
  if (first.device_type != tensor.device.device_type ||
      first.device_id != tensor.device.device_id) {
    throw std::invalid_argument("expected all tensors on one device");
  }
  device_ = first;
  return tensor;
}

View Arguments::view() {
  if (skip_none()) return {};
  const DLTensor source = tensor();
  if (source.ndim == 0) throw std::invalid_argument("expected at least one dimension");
  if (source.ndim > max_rank) throw TooManyStrides("expected at most 8 dimensions");
  View view{data_of(source), dtype_of(source.dtype), source.ndim};
  std::copy_n(source.shape, source.ndim, view.shape.begin());
  std::copy_n(source.strides, source.ndim, view.strides.begin());
  return view;
}

float Arguments::number() {
  PyObject* object = next();
  // Not just anything with __float__: a tensor's would wait for its device.
  if (!PyFloat_Check(object) && !PyLong_CheckExact(object)) wrong_type("a number");
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError{};
  if (std::abs(value) > std::numeric_limits<float>::max()) {
    throw std::invalid_argument("expected a number within float32's range");
  }
  return static_cast<float>(value);
}

std::optional<float> Arguments::optional_number() {
  return skip_none() ? std::nullopt : std::optional(number());
}

std::optional<DType> Arguments::optional_dtype() {
  return skip_none() ? std::nullopt : std::optional(choice<DType>());
}

bool Arguments::flag() {
  PyObject* object = next();
  if (!PyBool_Check(object)) wrong_type("a bool");
  return object == Py_True;
}

std::int64_t Arguments::integer() {
  const std::int64_t value = PyLong_AsLongLong(next());
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError{};
  return value;
}

const char* Arguments::text() {
  const char* value = PyUnicode_AsUTF8AndSize(next(), nullptr);
  if (value == nullptr) throw PythonError{};
  return value;
}

Fp8Tensor Arguments::fp8() {
  if (skip_none()) return {};
  PyObject* tuple = next();
  std::array<PyObject*, 8> items{};
  for (std::size_t index = 0; index < items.size(); ++index) {
    items[index] = checked(PyTuple_GetItem(tuple, static_cast<Py_ssize_t>(index)));
  }
  Arguments fields(items.data(), items.size());
  fields.device_ = device_;
  const Fp8Tensor result{.data = fields.view(),
                         .scales = data_of(fields.tensor()),
                         .scale_bytes = static_cast<std::size_t>(fields.integer()),
                         .options = {.group = static_cast<int>(fields.integer()),
                                     .power_of_two = fields.flag(),
                                     .layout = fields.choice<ScaleLayout>(),
                                     .fixed_scale = fields.flag(),
                                     .min_amax = fields.number()}};
  device_ = fields.device_;
  return result;
}

Context Arguments::context() const {
  if (!device_) wrong_type("a tensor");
  const DLDevice device = *device_;
#ifdef FUSENORM_EMULATED
  if (device.device_type == kDLCPU) return {.device = Device::cuda};
#endif
  if (device.device_type == kDLCUDA) {
    Context context{.device = Device::cuda, .device_index = device.device_id};
    if (exchange->current_work_stream(kDLCUDA, device.device_id, &context.stream) != 0) {
      throw PythonError{};
    }
    return context;
  }
  if (device.device_type != kDLCPU) throw std::invalid_argument("expected CPU or CUDA tensors");
  PyObject* threads = checked(PyObject_CallNoArgs(get_num_threads));
  const Context context{.threads = static_cast<int>(PyLong_AsLong(threads))};
  Py_DECREF(threads);
  return context;
}

Context Arguments::context_with_workspace() {
  const View workspace = view();
  Context result = context();
  result.workspace = workspace.data;
  result.workspace_bytes = workspace.shape[0] * sizeof(float);
  return result;
}

}  // namespace fusenorm::python
