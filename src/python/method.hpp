// Makes a Python function of a C++ one, and Python exceptions of what it throws.
#pragma once

#include "python/arguments.hpp"

namespace fusenorm::python {

inline PyObject* too_many_strides = nullptr;  // the module makes it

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
