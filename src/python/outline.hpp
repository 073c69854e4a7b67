// A record of which objects some containers hold, for a graph's guards.
#pragma once

#include "python/object.hpp"

namespace fusenorm::python {

// Bytes that stay the same for as long as the nested dicts, lists, tuples and sets in `value` hold
// equal numbers, and otherwise objects at the same addresses. Whoever compares them must know that
// those objects are still alive. The values under the keys in the tuple `ignored` are left out.
Owned outline(PyObject* value, PyObject* ignored, int depth);

}  // namespace fusenorm::python
