#include "python/signature.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>

namespace fusenorm::python {
namespace {

// These are the bounds that python/fusenorm/_base/checks.py knows.
char range_of(double value) {
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) return 'n';
  if (value < 0) return '-';
  return value < 1e-30 ? '0' : '+';
}

char layout_of(const DLTensor& tensor) {
  if (is_contiguous(tensor)) return 'c';
  return tensor.strides[tensor.ndim - 1] == 1 ? 'r' : 's';  // dense rows, or strided
}

// A file may put a tensor at any address, and the CPU's tensors are often mapped from one.
bool is_aligned(const DLTensor& tensor) {
  const std::uintptr_t bytes = (tensor.dtype.bits + 7) / 8;  // a power of two
  return (reinterpret_cast<std::uintptr_t>(data_of(tensor)) & (bytes - 1)) == 0;
}

}  // namespace

Slots::~Slots() {
  for (int index = 0; index < size_; ++index) Py_DECREF(slots_[index].object);
}

void Slots::add(PyObject* object) {
  Slot& slot = slots_.at(size_);
  slot.object = Py_NewRef(object);
  slot.described = false;
  slot.bytes = 0;
  ++size_;
}

void Slots::add(PyObject* tensor, const DLTensor& described) {
  add(tensor);
  slots_[size_ - 1].described = true;
  slots_[size_ - 1].tensor = described;
}

void Slots::replace(int index, Owned object) {
  const Owned before(std::exchange(slots_[index].object, object.release()));
  slots_[index].described = false;
}

const DLTensor& Slots::tensor(int index) {
  Slot& slot = slots_[index];
  if (!slot.described) slot.tensor = describe(slot.object);
  slot.described = true;
  return slot.tensor;
}

Signature::Signature(PyObject* arguments, PyObject* keywords, bool in_operator)
    : in_operator_(in_operator), differentiated_(!in_operator && is_grad_enabled()) {
#ifdef FUSENORM_EMULATED
  write("e");  // the tests load both modules, and each must run its own plans
#endif
  if (const char* backends = std::getenv("FUSENORM_BACKEND")) write_text('B', backends);
  for_each_item(arguments, [&](PyObject* argument) { read(argument, false); });
  PyObject *name = nullptr, *value = nullptr;
  for (Py_ssize_t at = 0; keywords != Py_None && PyDict_Next(keywords, &at, &name, &value) != 0;) {
    write_text('=', to_text(name));
    read(value, false);
  }
}

Owned Signature::key() const {
  return Owned(PyBytes_FromStringAndSize(key_.data(), static_cast<Py_ssize_t>(key_size_)));
}

void Signature::write(std::string_view bytes) {
  exists_ = exists_ && bytes.size() <= key_.size() - key_size_;
  if (!exists_) return;
  std::memcpy(key_.data() + key_size_, bytes.data(), bytes.size());
  key_size_ += bytes.size();
}

template <class... Values>
void Signature::write_values(char tag, Values... values) {
  write({&tag, 1});
  (write({reinterpret_cast<const char*>(&values), sizeof values}), ...);
}

void Signature::write_text(char tag, std::string_view text) {
  write_values(tag, static_cast<std::uint16_t>(text.size()));
  write(text);
}

bool Signature::is_repeated(PyObject* object) {
  for (int index = 0; index < slots.size(); ++index) {
    if (slots[index] != object) continue;
    write_values('@', static_cast<std::uint8_t>(index));
    return true;
  }
  return false;
}

// NOLINTBEGIN(misc-no-recursion): each level takes one of the few slots.
void Signature::read(PyObject* object, bool in_record) {
  exists_ = exists_ && slots.size() < Slots::capacity / 2;
  if (!exists_) return;
  if (object == Py_None) return write("N");
  if (has_plain_type(object) || (in_operator_ && is_tensor(object))) return read_tensor(object);
  if (PyBool_Check(object)) return write(object == Py_True ? "T" : "F");
  if (PyLong_Check(object)) {
    int overflow = 0;
    const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    exists_ = overflow == 0;
    return write_values('i', value);
  }
  if (PyUnicode_Check(object)) return write_text('s', to_text(object));
  if (is_dtype(object)) return write_values('d', reinterpret_cast<std::uintptr_t>(object));
  if (PyFloat_Check(object)) {
    const double value = PyFloat_AsDouble(object);
    if (in_record) return write_values('v', value);  // records are compared with each other
    slots.add(object);
    return write_values('f', range_of(value));
  }
  PyObject* parts = parts_of(object);
  exists_ = parts != nullptr;
  if (!exists_ || is_repeated(object)) return;
  slots.add(object);
  write_values('r', reinterpret_cast<std::uintptr_t>(parts));
  for_each_item(parts,
                [&](PyObject* name) { read(Owned(PyObject_GetAttr(object, name)).get(), true); });
}
// NOLINTEND(misc-no-recursion)

void Signature::read_tensor(PyObject* object) {
  if (is_repeated(object)) return;
  const std::optional<DLTensor> tensor = describe_if_plain(object);
  exists_ = tensor.has_value();
  if (!tensor) return;
  slots.add(object, *tensor);
  if (!device_) device_ = tensor->device;
  write_values(is_aligned(*tensor) ? 't' : 'u', tensor->dtype, tensor->device, tensor->ndim,
               layout_of(*tensor), differentiated_ && needs_gradient(object));
  // Labels, and the floats of their shape that follow, have one number a row and so no width.
  if (!first_rank_) first_rank_ = tensor->ndim;
  if (tensor->dtype.code == kDLInt && tensor->ndim + 1 == first_rank_) labels_ = shape_of(*tensor);
  const bool has_width =
      tensor->ndim > 0 && !(labels_ && std::ranges::equal(*labels_, shape_of(*tensor)));
  for (int axis = 0; axis < tensor->ndim - static_cast<int>(has_width); ++axis)
    write_values('x', number_of(tensor->shape[axis]));
  if (has_width) write_values('w', tensor->shape[tensor->ndim - 1]);
}

std::uint8_t Signature::number_of(std::int64_t size) {
  if (size < 2) return static_cast<std::uint8_t>(size);
  const auto index = static_cast<std::size_t>(std::ranges::find(sizes(), size) - sizes().begin());
  exists_ = exists_ && index < sizes_.size();
  if (exists_ && index == size_count_) sizes_[size_count_++] = size;
  return static_cast<std::uint8_t>(index + 2);
}

}  // namespace fusenorm::python
