#include "python/shortcut.hpp"

#include <algorithm>

#include "python/arguments.hpp"

namespace fusenorm::python {
namespace {

// These live as long as the process.
struct Helpers {
  PyObject* module = checked(PyImport_ImportModule("fusenorm._torch"));

  [[nodiscard]] PyObject* get(const char* name) const {
    return checked(PyObject_GetAttrString(module, name));
  }

  PyObject* observers = get("OBSERVERS");
  PyObject* tensor = get("Tensor");
  PyObject* parameter = get("Parameter");
  PyObject* forward_ad = get("forward_ad");
  PyObject* is_grad_enabled = get("is_grad_enabled");
  PyObject* dtypes = get("DTYPES");
  PyObject* empty_on_cpu = get("empty_on_cpu");
  PyObject* empty_on_current_gpu = get("empty_on_current_gpu");
  PyObject* current_gpu = get("current_gpu");
  PyObject* mark_written = get("mark_written");
  PyObject* is_neg = checked(PyObject_GetAttrString(tensor, "is_neg"));
  PyObject* requires_grad = checked(PyUnicode_InternFromString("requires_grad"));
  PyObject* dual_level = checked(PyUnicode_InternFromString("_current_level"));
};

// Not a guarded static: the import may release the GIL to a thread that would then wait for us.
const Helpers& helpers() {
  static const Helpers* found = nullptr;
  if (found == nullptr) found = new Helpers;
  return *found;
}

bool is_true(PyObject* new_reference) { return PyObject_IsTrue(Owned(new_reference).get()) != 0; }

PyObject* call(PyObject* function, PyObject* argument) {
  return checked(PyObject_CallFunctionObjArgs(function, argument, nullptr));
}

}  // namespace

Route route_for(std::span<PyObject* const> tensors) {
  const Helpers& torch = helpers();
  for (Py_ssize_t index = 0, count = PyTuple_Size(torch.observers); index < count; ++index) {
    if (is_true(PyObject_CallNoArgs(PyTuple_GetItem(torch.observers, index))))
      return Route::through_operator;
  }
  if (PyLong_AsLong(Owned(PyObject_GetAttr(torch.forward_ad, torch.dual_level)).get()) >= 0)
    return Route::through_operator;
  bool wanted = false;
  for (PyObject* tensor : tensors) {
    if (tensor == Py_None) continue;
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    if ((type != torch.tensor && type != torch.parameter) || is_true(call(torch.is_neg, tensor)))
      return Route::through_operator;
    wanted = wanted || is_true(PyObject_GetAttr(tensor, torch.requires_grad));
  }
  return wanted && is_true(PyObject_CallNoArgs(torch.is_grad_enabled)) ? Route::autograd
                                                                       : Route::direct;
}

Allocator::Allocator(const Context& context)
    : function_(context.device_index < 0 ? helpers().empty_on_cpu
                                         : helpers().empty_on_current_gpu) {
  if (context.device_index < 0) return;
  const Owned current(PyObject_CallNoArgs(helpers().current_gpu));
  if (PyLong_AsLong(current.get()) != context.device_index) {
    throw std::invalid_argument("expected tensors on the current GPU");
  }
}

PyObject* Allocator::empty(Shape shape, DType dtype) const {
  return empty(shape, checked(PyTuple_GetItem(helpers().dtypes, static_cast<int>(dtype))));
}

PyObject* Allocator::empty(Shape shape, PyObject* dtype) const {
  if (dtype == Py_None) return Py_NewRef(Py_None);
  const Py_ssize_t rank = std::ssize(shape);
  const Owned sizes(PyTuple_New(rank)), strides(PyTuple_New(rank));
  std::int64_t stride = 1;
  for (Py_ssize_t axis = rank - 1; axis >= 0; --axis) {
    PyTuple_SetItem(sizes.get(), axis, checked(PyLong_FromLongLong(shape[axis])));
    PyTuple_SetItem(strides.get(), axis, checked(PyLong_FromLongLong(stride)));
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return checked(
      PyObject_CallFunctionObjArgs(function_, sizes.get(), strides.get(), dtype, nullptr));
}

PyObject* Allocator::like(const ConstView& rows) const {
  require_dense_columns(rows);
  return rows.present() ? empty(shape_of(rows), rows.dtype) : Py_NewRef(Py_None);
}

void require_dense_columns(const ConstView& rows) {
  if (rows.present() && rows.strides[rows.rank - 1] != 1) {
    throw std::invalid_argument("expected dense columns");
  }
}

std::int64_t workspace_floats(Device device, const ConstView& dy, int sums) {
  if (!dy.present()) throw std::invalid_argument("dy: expected a tensor, got None");
  std::int64_t rows = 1;
  for (int axis = 0; axis + 1 < dy.rank; ++axis) rows *= dy.shape[axis];
  return static_cast<std::int64_t>(workspace_bytes(device, rows, dy.shape[dy.rank - 1], sums) /
                                   sizeof(float));
}

void mark_written(PyObject* first, PyObject* second) {
  if (first == Py_None && second == Py_None) return;
  const Owned both(PyTuple_Pack(2, first, second));
  const Owned nothing(call(helpers().mark_written, both.get()));
}

}  // namespace fusenorm::python
