// The parts of a small call that cost too much in Python. fusenorm._torch supplies what they ask.
#pragma once

#include <Python.h>

#include <cstdint>
#include <fusenorm/fusenorm.hpp>
#include <span>

namespace fusenorm::python {

enum class Route : std::uint8_t { direct, autograd, through_operator };

// For a call on these tensors and Nones. This leaves it to DLPack to refuse those without memory.
Route route_for(std::span<PyObject* const> tensors);

// A new reference: `given` unless that is None, else a new dense tensor like `rows`, or None.
PyObject* given_or_empty(PyObject* given, const ConstView& rows, const Context& context);

void mark_written(PyObject* first, PyObject* second);

}  // namespace fusenorm::python
