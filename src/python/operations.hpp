#pragma once

#include <Python.h>

namespace fusenorm::python {

// The module's functions that run kernels. An empty entry ends the table.
PyMethodDef* operations();

}  // namespace fusenorm::python
