// A record of which objects some containers hold, for a graph's guards.
#pragma once

#include "python/object.hpp"

namespace fusenorm::python {

// A digest that stays the same for as long as the nested dicts, lists, tuples and sets in `value`
// hold equal numbers, and otherwise objects at the same addresses. Whoever compares two must know
// that those objects are still alive. The values under the keys in the tuple `ignored` are left
// out.
std::uint64_t outline(PyObject* value, PyObject* ignored, int depth);

}  // namespace fusenorm::python
