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

using Shape = std::span<const std::int64_t>;

inline Shape shape_of(const ConstView& view) { return Shape(view.shape).first(view.rank); }

// Makes dense tensors on a call's device, and returns new references.
class Allocator {
 public:
  // Throws if that is a GPU other than the current one.
  explicit Allocator(const Context& context);

  [[nodiscard]] PyObject* empty(Shape shape, DType dtype) const;
  // None if the torch.dtype is.
  [[nodiscard]] PyObject* empty(Shape shape, PyObject* dtype) const;
  // None if the rows are absent. They must have dense columns.
  [[nodiscard]] PyObject* like(const ConstView& rows) const;

 private:
  PyObject* function_;
};

// Throws for strided columns, which the general route copies for the faster kernel.
void require_dense_columns(const ConstView& rows);

std::int64_t workspace_floats(Device device, const ConstView& dy, int sums);

void mark_written(PyObject* first, PyObject* second);

}  // namespace fusenorm::python
