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

PyObject* given_or_empty(PyObject* given, const ConstView& rows, const Context& context) {
  if (given != Py_None || !rows.present()) return Py_NewRef(given);
  const Helpers& torch = helpers();
  const bool gpu = context.device_index >= 0;
  if (rows.strides[rows.rank - 1] != 1 ||
      (gpu && PyLong_AsLong(Owned(PyObject_CallNoArgs(torch.current_gpu)).get()) !=
                  context.device_index)) {
    throw std::invalid_argument("the general route copies strided columns, and selects the GPU");
  }
  const Owned shape(PyTuple_New(rows.rank)), strides(PyTuple_New(rows.rank));
  std::int64_t stride = 1;
  for (int axis = rows.rank - 1; axis >= 0; --axis) {
    PyTuple_SetItem(shape.get(), axis, checked(PyLong_FromLongLong(rows.shape[axis])));
    PyTuple_SetItem(strides.get(), axis, checked(PyLong_FromLongLong(stride)));
    stride *= std::max<std::int64_t>(rows.shape[axis], 1);
  }
  PyObject* dtype = checked(PyTuple_GetItem(torch.dtypes, static_cast<int>(rows.dtype)));
  return checked(PyObject_CallFunctionObjArgs(gpu ? torch.empty_on_current_gpu : torch.empty_on_cpu,
                                              shape.get(), strides.get(), dtype, nullptr));
}

void mark_written(PyObject* first, PyObject* second) {
  if (first == Py_None && second == Py_None) return;
  const Owned both(PyTuple_Pack(2, first, second));
  const Owned nothing(call(helpers().mark_written, both.get()));
}

}  // namespace fusenorm::python
