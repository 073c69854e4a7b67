// The extension module, and its functions that run no kernel.
#include <cstdlib>
#include <vector>

#include "core/overlap.hpp"
#include "cpu/kernels.hpp"
#include "python/method.hpp"
#include "python/operations.hpp"
#include "python/shortcut.hpp"

namespace fusenorm::python {
namespace {

PyObject* to_python(std::string_view text) {
  return PyUnicode_FromStringAndSize(text.data(), static_cast<Py_ssize_t>(text.size()));
}

PyObject* call_workspace_floats(Arguments& read) {
  const View dy = read.view();
  const auto sums = static_cast<int>(read.integer());
  return PyLong_FromLongLong(workspace_floats(read.context().device, dy, sums));
}

PyObject* call_check_overlaps(Arguments& read) {
  struct Named {
    const char* name;
    ConstView view;
    bool written, rows;
  };
  std::vector<Named> tensors;
  while (!read.done()) tensors.push_back({read.text(), read.view(), read.flag(), read.flag()});
  for (const Named& output : tensors) {
    if (!output.written) continue;
    require_distinct_elements(output.name, output.view);
    for (const Named& other : tensors) {
      if (&other == &output) continue;
      require_apart(output.name, output.view, other.name, other.view,
                    other.rows && !other.written ? Aliasing::exact : Aliasing::forbidden);
    }
  }
  return Py_NewRef(Py_None);
}

// os.environ takes ten times as long, and this is read on every call.
PyObject* call_backend_variable(Arguments& /*read*/) {
  const char* value = std::getenv("FUSENORM_BACKEND");
  return PyUnicode_DecodeFSDefault(value == nullptr ? "" : value);
}

PyObject* call_version(Arguments& /*read*/) { return to_python(version()); }
PyObject* call_cuda_architectures(Arguments& /*read*/) { return to_python(cuda_architectures()); }
PyObject* call_cpu_instruction_set(Arguments& /*read*/) { return to_python(cpu_instruction_set()); }

PyObject* call_cuda_can_run(Arguments& read) {
  return PyBool_FromLong(static_cast<long>(cuda_can_run(static_cast<int>(read.integer()))));
}

PyObject* call_use_instruction_set(Arguments& read) {
  return PyBool_FromLong(static_cast<long>(cpu::use_instruction_set(read.text())));
}

PyObject* create_module() {
  static std::array methods{method<call_workspace_floats>("workspace_floats"),
                            method<call_check_overlaps>("check_overlaps"),
                            method<call_backend_variable>("backend_variable"),
                            method<call_version>("version"),
                            method<call_cuda_architectures>("cuda_architectures"),
                            method<call_cuda_can_run>("cuda_can_run"),
                            method<call_cpu_instruction_set>("cpu_instruction_set"),
                            method<call_use_instruction_set>("use_instruction_set"),
                            PyMethodDef{}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "fusenorm._C", nullptr, -1, methods.data()};
  try {
    connect_to_torch();
  } catch (const PythonError&) {
    return nullptr;
  }
  PyObject* module = PyModule_Create(&definition);
  if (module == nullptr) return nullptr;
  too_many_strides = PyErr_NewException("fusenorm._C.TooManyStrides", PyExc_ValueError, nullptr);
  if (PyModule_AddObjectRef(module, "TooManyStrides", too_many_strides) == 0 &&
      PyModule_AddFunctions(module, operations()) == 0) {
    return module;
  }
  Py_DECREF(module);
  return nullptr;
}

}  // namespace
}  // namespace fusenorm::python

#ifdef FUSENORM_EMULATED
PyMODINIT_FUNC PyInit__emulated() { return fusenorm::python::create_module(); }
#else
// NOLINTNEXTLINE(bugprone-reserved-identifier): Python chooses this name.
PyMODINIT_FUNC PyInit__C() { return fusenorm::python::create_module(); }
#endif
