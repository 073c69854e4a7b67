// Reads a call's Python arguments in order. Tensors come through DLPack's C exchange table, so
// nothing here depends on PyTorch's version.
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>

#include <fusenorm/fusenorm.hpp>
#include <span>

namespace fusenorm::python {

// Thrown when a Python exception is already set.
struct PythonError {};

inline PyObject* checked(PyObject* object) {
  if (object == nullptr) throw PythonError{};
  return object;
}

// Takes over a new reference, or throws if making it failed.
class Owned {
 public:
  explicit Owned(PyObject* object) : object_(checked(object)) {}
  ~Owned() { Py_DecRef(object_); }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  [[nodiscard]] PyObject* get() const { return object_; }

 private:
  PyObject* object_;
};

// Finds PyTorch's exchange table. Throws if there is none.
void connect_to_torch();

class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : next_(items), end_(items + count) {}

  // None gives an absent value wherever the type has one.
  View view();
  std::optional<float> optional_number();
  std::optional<DType> optional_dtype();
  float number();
  bool flag();
  std::int64_t integer();
  const char* text();

  template <class Enumeration>
  Enumeration choice() {
    return static_cast<Enumeration>(integer());
  }

  // None, or a tuple: data, scales, their buffer's bytes, then the fields of Fp8Options.
  Fp8Tensor fp8();

  // Where the tensors read so far live; with a workspace if the next argument is one.
  Context context() const;
  Context context_with_workspace();

  [[nodiscard]] std::span<PyObject* const> rest() const { return {next_, end_}; }

  // Goes on with other arguments of the same call.
  Arguments& then(std::span<PyObject* const> items) {
    next_ = items.data();
    end_ = next_ + items.size();
    return *this;
  }

  [[nodiscard]] bool done() const { return next_ == end_; }

 private:
  PyObject* next();
  bool skip_none();
  DLTensor tensor();

  PyObject* const* next_;
  PyObject* const* end_;
  std::optional<DLDevice> device_;
};

}  // namespace fusenorm::python
