#pragma once

#include "python/arguments.hpp"

namespace fusenorm::python {

// The module's functions that run kernels. An empty entry ends the table.
PyMethodDef* operations();

NormInputs norm_inputs(Arguments& read);

}  // namespace fusenorm::python
