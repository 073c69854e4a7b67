// The common eager calls of a norm. These allocate their own results, which from Python would take
// longer than a small kernel. python/fusenorm/_C.pyi has their arguments.
#pragma once

#include "python/arguments.hpp"

namespace fusenorm::python {

PyObject* call_norm_shortcut(Arguments& read);
PyObject* call_norm_training_shortcut(Arguments& read);
PyObject* call_norm_backward_shortcut(Arguments& read);

}  // namespace fusenorm::python
