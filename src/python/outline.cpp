#include "python/outline.hpp"

#include <algorithm>
#include <bit>
#include <vector>

namespace fusenorm::python {
namespace {

// NOLINTBEGIN(misc-no-recursion): `depth` bounds it.
class Outliner {
 public:
  explicit Outliner(PyObject* ignored) {
    for_each_item(ignored, [&](PyObject* key) { ignored_.push_back(key); });
  }

  void add(PyObject* value, int depth) {
    const PyTypeObject* type = Py_TYPE(value);
    if (type == &PyFloat_Type) {
      add_address(type);
      mix(std::bit_cast<std::uint64_t>(PyFloat_AsDouble(value)));
    } else if (type == &PyLong_Type) {
      int overflow = 0;
      const std::int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
      add_address(overflow == 0 ? static_cast<const void*>(type) : value);
      mix(static_cast<std::uint64_t>(number));
    } else if (type == &PyBool_Type || value == Py_None || depth == 0) {
      add_address(value);
    } else {
      add_other(value, depth - 1);
    }
  }

  [[nodiscard]] std::uint64_t digest() const { return digest_; }

 private:
  // Each step is a bijection, so a change in one word always changes the digest.
  void mix(std::uint64_t word) {
    digest_ = (digest_ ^ word) * 0x9E3779B97F4A7C15U;
    digest_ ^= digest_ >> 32U;
  }

  void add_address(const void* address) { mix(reinterpret_cast<std::uintptr_t>(address)); }

  void add_other(PyObject* value, int depth) {
    if (PyDict_Check(value)) {
      PyObject* key = nullptr;
      PyObject* part = nullptr;
      for (Py_ssize_t place = 0; PyDict_Next(value, &place, &key, &part) != 0;) {
        if (std::ranges::find(ignored_, key) != ignored_.end()) continue;
        add_address(key);
        add(part, depth);
      }
    } else if (PyList_Check(value) || PyTuple_Check(value) || Py_IS_TYPE(value, &PySet_Type)) {
      const Owned parts(PySequence_Tuple(value));
      const Py_ssize_t count = PyTuple_Size(parts.get());
      for (Py_ssize_t index = 0; index < count; ++index) add(item(parts.get(), index), depth);
    } else {
      add_address(value);
      return;
    }
    add_address(Py_TYPE(value));  // which also marks the container's end
  }

  std::vector<PyObject*> ignored_;
  std::uint64_t digest_ = 0;
};
// NOLINTEND(misc-no-recursion)

}  // namespace

std::uint64_t outline(PyObject* value, PyObject* ignored, int depth) {
  Outliner outliner(ignored);
  outliner.add(value, depth);
  return outliner.digest();
}

}  // namespace fusenorm::python
