#include "python/torch.hpp"

#include <algorithm>

#include "core/portable.hpp"

namespace fusenorm::python {
namespace {

const DLPackExchangeAPI* exchange = nullptr;

// These live as long as the process, as PyTorch does.
struct Internals {
  PyObject* module = checked(PyImport_ImportModule("fusenorm._torch.internals"));

  [[nodiscard]] PyObject* get(const char* name, PyObject* owner = nullptr) const {
    return checked(PyObject_GetAttrString(owner == nullptr ? module : owner, name));
  }

  PyObject* torch = get("torch");
  PyObject* tensor = get("Tensor");
  PyObject* parameter = get("Parameter");
  PyObject* dtype = get("dtype", torch);
  PyObject* dtypes = get("DTYPES");
  PyObject* records = get("RECORDS");
  PyObject* observers = get("OBSERVERS");
  PyObject* forward_ad = get("forward_ad");
  PyObject* has_function_modes = get("has_function_modes");
  PyObject* count_function_modes = get("count_function_modes");
  PyObject* pop_function_mode = get("pop_function_mode");
  PyObject* push_function_mode = get("push_function_mode");
  PyObject* default_device_mode = get("DeviceContext");
  PyObject* enter_gpu = get("enter_gpu");
  PyObject* leave_gpu = get("leave_gpu");
  PyObject* empty_on_cpu = get("empty_on_cpu");
  PyObject* empty_on_current_gpu = get("empty_on_current_gpu");
  PyObject* borrow_on_gpu = get("borrow_on_gpu");
  PyObject* return_to_gpu = get("return_to_gpu");
  PyObject* is_grad_enabled = get("is_grad_enabled", torch);
  PyObject* is_inference_mode_enabled = get("is_inference_mode_enabled", torch);
  PyObject* get_num_threads = get("get_num_threads", torch);
  PyObject* is_neg = get("is_neg", tensor);
  PyObject* as_strided = get("as_strided_", tensor);
  PyObject* untyped_storage = get("untyped_storage", tensor);
  PyObject* storage_offset = get("storage_offset", tensor);
  PyObject* storage_bytes = get("nbytes", get("UntypedStorage", torch));
  PyObject* profiler_state = get("profiler_state");
  PyObject* begin_event = get("begin_event");
  PyObject* end_event = get("end_event");
  PyObject* is_profiling = checked(PyUnicode_InternFromString("_is_profiler_enabled"));
  PyObject* requires_grad = checked(PyUnicode_InternFromString("requires_grad"));
  PyObject* dual_level = checked(PyUnicode_InternFromString("_current_level"));
};

// Not a guarded static: the import may release the GIL to a thread that would then wait for us.
const Internals& internals() {
  static const Internals* found = nullptr;
  if (found == nullptr) found = new Internals;
  return *found;
}

PyObject* type_of(PyObject* object) { return reinterpret_cast<PyObject*>(Py_TYPE(object)); }

bool is_empty(const DLTensor& tensor) { return std::ranges::count(shape_of(tensor), 0) != 0; }

Owned to_tuple(Shape values) {
  return make_tuple(values.size(),
                    [&](std::size_t index) { return PyLong_FromLongLong(values[index]); });
}

// For destructors, which may run while a Python exception is on its way out.
void call_keeping_error(PyObject* function, PyObject* argument) {
  PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  Py_DecRef(PyObject_CallFunctionObjArgs(function, argument, nullptr));
  PyErr_Restore(type, value, traceback);
}

}  // namespace

void connect_to_torch() {
  const Owned torch(PyImport_ImportModule("torch"));
  const Owned tensor_type(PyObject_GetAttrString(torch.get(), "Tensor"));
  PyObject* capsule = PyObject_GetAttrString(tensor_type.get(), "__dlpack_c_exchange_api__");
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

bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(internals().tensor)) != 0;
}

bool has_plain_type(PyObject* object) {
  return type_of(object) == internals().tensor || type_of(object) == internals().parameter;
}

bool is_dtype(PyObject* object) { return type_of(object) == internals().dtype; }

PyObject* parts_of(PyObject* object) {
  return PyDict_GetItem(internals().records, type_of(object));
}

DLTensor describe(PyObject* tensor) {
  if (!is_tensor(tensor)) throw std::invalid_argument("expected a tensor");
  DLTensor described{};
  if (exchange->dltensor_from_py_object_no_sync(tensor, &described) != 0) throw PythonError{};
  return described;
}

std::optional<DLTensor> describe_memory(PyObject* tensor) {
  DLTensor described{};
  // This is how DLPack says that a tensor is sparse, nested, a wrapper or on the meta device.
  if (exchange->dltensor_from_py_object_no_sync(tensor, &described) != 0) {
    PyErr_Clear();
    return {};
  }
  if (described.device.device_type == kDLCUDAHost) described.device = {kDLCPU, 0};  // pinned
  const DLDeviceType kind = described.device.device_type;
  if ((kind != kDLCPU && kind != kDLCUDA) || (described.data == nullptr && !is_empty(described)))
    return {};
  return described;
}

bool is_negated(PyObject* tensor) { return is_true(call(internals().is_neg, tensor)); }

std::optional<DLTensor> describe_if_plain(PyObject* tensor) {
  const std::optional<DLTensor> described = describe_memory(tensor);
  return described && is_negated(tensor) ? std::nullopt : described;
}

void* data_of(const DLTensor& tensor) {
  return tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset;
}

View view_of(const DLTensor& tensor, bool as_column) {
  const int rank = tensor.ndim + static_cast<int>(as_column);
  if (rank == 0 || rank > max_rank) throw std::invalid_argument("expected 1 to 8 dimensions");
  const auto dtype = [type = tensor.dtype] {
    if (type.code == kDLBfloat && type.bits == 16) return DType::bfloat16;
    if (type.code == kDLFloat && type.bits == 32) return DType::float32;
    if (type.code == kDLFloat && type.bits == 16) return DType::float16;
    if (type.code == kDLFloat8_e4m3fn) return DType::float8_e4m3;
    if (type.code == kDLFloat8_e5m2) return DType::float8_e5m2;
    if (type.code == kDLInt && type.bits == 32) return DType::int32;
    if (type.code == kDLInt && type.bits == 64) return DType::int64;
    if (type.code == kDLInt && type.bits == 8) return DType::int8;
    if (type.code == kDLUInt && type.bits == 8) return DType::uint8;
    if (type.code == kDLFloat4_e2m1fn) return DType::float4_e2m1x2;
    PyErr_SetString(PyExc_TypeError, "expected a tensor of a dtype that the core has");
    throw PythonError{};
  };
  View view{data_of(tensor), dtype(), rank};
  view.shape[rank - 1] = view.strides[rank - 1] = 1;
  std::copy_n(tensor.shape, tensor.ndim, view.shape.begin());
  std::copy_n(tensor.strides, tensor.ndim, view.strides.begin());
  return view;
}

DType dtype_of(PyObject* dtype) {
  for (Py_ssize_t index = 0; index < PyTuple_Size(internals().dtypes); ++index) {
    if (item(internals().dtypes, index) == dtype) return static_cast<DType>(index);
  }
  throw std::invalid_argument("expected float32, float16 or bfloat16");
}

bool is_contiguous(const DLTensor& tensor) {
  std::int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; stride *= tensor.shape[axis--]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return is_empty(tensor);
  }
  return true;
}

std::int64_t elements_from(PyObject* tensor, const DLTensor& described) {
  const Internals& torch = internals();
  const Owned bytes = call(torch.storage_bytes, call(torch.untyped_storage, tensor).get());
  return to_integer(bytes.get()) / (described.dtype.bits / 8) -
         to_integer(call(torch.storage_offset, tensor).get());
}

bool is_grad_enabled() { return is_true(call(internals().is_grad_enabled)); }

bool needs_gradient(PyObject* tensor) {
  const Internals& torch = internals();
  return is_true(Owned(PyObject_GetAttr(tensor, torch.requires_grad))) &&
         !is_true(call(torch.is_inference_mode_enabled));
}

Observers::Observers() {
  const Internals& torch = internals();
  bool seen = to_integer(Owned(PyObject_GetAttr(torch.forward_ad, torch.dual_level)).get()) >= 0;
  for_each_item(torch.observers,
                [&](PyObject* observer) { seen = seen || is_true(call(observer)); });
  if (seen) return;
  if (is_true(call(torch.has_function_modes))) {
    if (to_integer(call(torch.count_function_modes).get()) != 1) return;
    set_aside_.emplace(call(torch.pop_function_mode));
    if (type_of(set_aside_->get()) != torch.default_device_mode) return;
  }
  any_ = false;
}

Observers::~Observers() {
  if (set_aside_) call_keeping_error(internals().push_function_mode, set_aside_->get());
}

Profiled::Profiled(std::string_view name) {
  const Internals& torch = internals();
  if (PyDict_GetItem(torch.profiler_state, torch.is_profiling) != Py_True) return;
  const Owned text(PyUnicode_FromStringAndSize(name.data(), static_cast<Py_ssize_t>(name.size())));
  event_.emplace(call(torch.begin_event, text.get()));
}

Profiled::~Profiled() {
  if (event_) call_keeping_error(internals().end_event, event_->get());
}

OnDevice::OnDevice(DLDevice device) {
  if (device.device_type != kDLCUDA) {
#ifdef FUSENORM_EMULATED
    context_.device = Device::cuda;
#endif
    context_.threads = static_cast<int>(to_integer(call(internals().get_num_threads).get()));
    return;
  }
  context_ = {.device = Device::cuda, .device_index = device.device_id};
  if (exchange->current_work_stream(kDLCUDA, device.device_id, &context_.stream) != 0)
    throw PythonError{};
  Owned previous = call(internals().enter_gpu, Owned(PyLong_FromLong(device.device_id)).get());
  if (to_integer(previous.get()) != device.device_id) previous_gpu_.emplace(std::move(previous));
}

OnDevice::~OnDevice() {
  if (context_.device_index < 0) return;
  for (const Owned& address : scratch_)
    call_keeping_error(internals().return_to_gpu, address.get());
  if (previous_gpu_) call_keeping_error(internals().leave_gpu, previous_gpu_->get());
}

Owned OnDevice::empty(Shape shape, PyObject* dtype) const {
  std::array<std::int64_t, max_rank> strides{};
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;
       stride *= std::max<std::int64_t>(shape[axis], 1))
    strides.at(axis) = stride;
  return call(
      context_.device_index < 0 ? internals().empty_on_cpu : internals().empty_on_current_gpu,
      to_tuple(shape).get(), to_tuple(Shape(strides).first(shape.size())).get(), dtype);
}

void* OnDevice::scratch(std::size_t bytes) {
  if (context_.device_index < 0) {
    const auto floats = static_cast<std::int64_t>(divide_up(bytes, sizeof(float)));
    PyObject* dtype = item(internals().dtypes, static_cast<int>(DType::float32));
    return data_of(describe(scratch_.emplace_back(empty(std::array{floats}, dtype)).get()));
  }
  const Owned size(PyLong_FromSize_t(bytes)), stream(PyLong_FromVoidPtr(context_.stream));
  scratch_.push_back(call(internals().borrow_on_gpu, size.get(), stream.get()));
  return PyLong_AsVoidPtr(scratch_.back().get());
}

Context OnDevice::with_workspace(std::size_t bytes) {
  Context context = context_;
  context.workspace = bytes == 0 ? nullptr : scratch(bytes);
  context.workspace_bytes = bytes;
  return context;
}

Owned OnDevice::empty_columns(Shape shape, std::int64_t pitch, PyObject* dtype) const {
  const Owned buffer = empty(std::array{columns_of(shape) * pitch}, dtype);
  const auto strides = column_major_strides(shape, pitch);
  return call(internals().as_strided, buffer.get(), to_tuple(shape).get(),
              to_tuple(Shape(strides).first(shape.size())).get());
}

}  // namespace fusenorm::python
