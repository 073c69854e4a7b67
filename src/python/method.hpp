// Makes a Python function of a C++ one, and Python exceptions of what it throws.
#pragma once

#include "python/arguments.hpp"

namespace fusenorm::python {

inline PyObject* too_many_strides = nullptr;  // the module makes it

// Runs a kernel with other Python threads free to run.
template <class Function, class... Parameters>
PyObject* released(Function function, const Parameters&... parameters) {
  struct Release {
    PyThreadState* state = PyEval_SaveThread();
    ~Release() { PyEval_RestoreThread(state); }
  };
  {
    const Release release;
    function(parameters...);
  }
  return Py_NewRef(Py_None);
}

template <PyObject* (*kFunction)(Arguments&)>
PyObject* translate(PyObject* /*module*/, PyObject* const* items, Py_ssize_t count) {
  try {
    Arguments arguments(items, count);
    return kFunction(arguments);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const TooManyStrides& error) {
    PyErr_SetString(too_many_strides, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <PyObject* (*kFunction)(Arguments&)>
PyMethodDef method(const char* name) noexcept {
  const auto erased = reinterpret_cast<void (*)()>(translate<kFunction>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

}  // namespace fusenorm::python
