// What the binding asks of PyTorch. Tensors come through DLPack's C exchange table and all else
// through fusenorm._torch.internals, so nothing here depends on PyTorch's version.
#pragma once

#include <dlpack/dlpack.h>

#include <fusenorm/fusenorm.hpp>
#include <optional>
#include <span>
#include <vector>

#include "python/object.hpp"

namespace fusenorm::python {

using Shape = std::span<const std::int64_t>;

// Finds PyTorch's exchange table. Throws if there is none.
void connect_to_torch();

bool is_tensor(PyObject* object);
// Whether it is a Tensor or a Parameter, and no subclass.
bool has_plain_type(PyObject* object);
bool is_dtype(PyObject* object);
// The names of a record's attributes, or null for any other object.
PyObject* parts_of(PyObject* object);

DLTensor describe(PyObject* tensor);
// Nothing unless the tensor's memory holds its values. DLPack exports some others without a word.
std::optional<DLTensor> describe_if_plain(PyObject* tensor);
// Its two halves. A negated view, such as `z.conj().imag`, holds its values with the other sign.
std::optional<DLTensor> describe_memory(PyObject* tensor);
bool is_negated(PyObject* tensor);

inline Shape shape_of(const DLTensor& tensor) {
  return {tensor.shape, static_cast<std::size_t>(tensor.ndim)};
}
// Of a matrix whose columns lie `pitch` apart, or of several in a row.
inline std::int64_t columns_of(Shape shape) {
  return shape.back() * (shape.size() == 3 ? shape[0] : 1);
}
inline std::array<std::int64_t, 3> column_major_strides(Shape shape, std::int64_t pitch) {
  if (shape.size() == 3) return {shape[2] * pitch, 1, pitch};
  return {1, pitch};
}
void* data_of(const DLTensor& tensor);
// `as_column` adds a last dimension of size 1.
View view_of(const DLTensor& tensor, bool as_column = false);
DType dtype_of(PyObject* dtype);
bool is_contiguous(const DLTensor& tensor);
// From a tensor's first element to the end of its storage.
std::int64_t elements_from(PyObject* tensor, const DLTensor& described);

bool is_grad_enabled();
// Given that gradients are enabled.
bool needs_gradient(PyObject* tensor);

// Asks whether a tracer, mode or transform needs to see each operator. The mode that
// torch.set_default_device installs does not: it is set aside while this lives, since it would send
// every question about a tensor through Python.
class Observers {
 public:
  Observers();
  ~Observers();
  Observers(const Observers&) = delete;
  Observers& operator=(const Observers&) = delete;

  [[nodiscard]] bool any() const { return any_; }

 private:
  bool any_ = true;
  std::optional<Owned> set_aside_;
};

// While a profiler runs, shows it the time for which this lives, as "fusenorm::name".
class Profiled {
 public:
  explicit Profiled(std::string_view name);
  ~Profiled();
  Profiled(const Profiled&) = delete;
  Profiled& operator=(const Profiled&) = delete;

 private:
  std::optional<Owned> event_;
};

// Makes a call's device the current one while it lives, and allocates there.
class OnDevice {
 public:
  explicit OnDevice(DLDevice device);
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] Owned empty(Shape shape, PyObject* dtype) const;
  // With `column_major_strides`. The last column has its padding too.
  [[nodiscard]] Owned empty_columns(Shape shape, std::int64_t pitch, PyObject* dtype) const;
  // Memory for as long as this lives. A GPU's is PyTorch's too, but without a tensor's cost.
  [[nodiscard]] void* scratch(std::size_t bytes);
  // The context, with such memory for its workspace.
  [[nodiscard]] Context with_workspace(std::size_t bytes);

 private:
  Context context_;
  std::vector<Owned> scratch_;  // addresses on a GPU, and else tensors
  std::optional<Owned> previous_gpu_;
};

}  // namespace fusenorm::python
