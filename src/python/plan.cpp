#include "python/plan.hpp"

#include <algorithm>

namespace fusenorm::python {
namespace {

int to_slot(PyObject* number) { return static_cast<int>(to_integer(number)); }

bool has_columns_apart(const DLTensor& tensor, std::int64_t pitch) {
  const auto strides = column_major_strides(shape_of(tensor), pitch);
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != strides.at(axis)) return false;
  }
  return true;
}

}  // namespace

Plan::Plan(PyObject* parts)
    : parts_(Py_NewRef(parts)),
      kernel_(Binding::find(to_text(item(parts, 0)))),
      before_(read_steps(item(parts, 3))),
      after_(read_steps(item(parts, 5))),
      result_(to_slot(item(parts, 6))),
      explain_(item(parts, 7)),
      label_(to_text(item(parts, 8))) {
  for_each_item(item(parts, 1), [&](PyObject* constant) { constants_.push_back(constant); });
  for_each_item(item(parts, 2), [&](PyObject* field) {
    fields_.push_back({Name::hash_of(to_text(item(field, 0))), to_slot(item(field, 1))});
  });
  for_each_item(item(parts, 4), [&](PyObject* given) {
    Buffer buffer{to_slot(item(given, 0)), item(given, 1), to_slot(item(given, 2))};
    for_each_item(item(given, 3), [&](PyObject* size) { buffer.shape.emplace_back(size); });
    if (item(given, 4) != Py_None) buffer.pitch.emplace(item(given, 4));
    buffers_.push_back(std::move(buffer));
  });
}

std::vector<Plan::Step> Plan::read_steps(PyObject* steps) {
  std::vector<Step> read;
  for_each_item(steps, [&](PyObject* given) {
    Step step{to_slot(item(given, 0)), item(given, 1), item(given, 2)};
    for_each_item(item(given, 3), [&](PyObject* slot) { step.arguments.push_back(to_slot(slot)); });
    read.push_back(std::move(step));
  });
  return read;
}

// An int; ("#", the number of a size); or ("+", "*" or "/", left, right).
void Plan::Size::append(PyObject* expression) {
  std::vector<PyObject*> waiting{expression};
  while (!waiting.empty()) {
    PyObject* next = waiting.back();
    waiting.pop_back();
    const char operation = PyLong_Check(next) ? 'c' : to_text(item(next, 0)).front();
    if (operation == 'c' || operation == '#') {
      operations_.emplace_back(operation, to_integer(operation == 'c' ? next : item(next, 1)));
    } else {
      operations_.emplace_back(operation, 0);
      waiting.insert(waiting.end(), {item(next, 1), item(next, 2)});
    }
  }
  std::ranges::reverse(operations_);
}

std::int64_t Plan::Size::evaluate(Shape sizes) const {
  std::array<std::int64_t, 16> stack;
  std::size_t depth = 0;
  for (const auto& [operation, value] : operations_) {
    if (operation == 'c' || operation == '#') {
      stack.at(depth++) = operation == 'c' ? value : sizes[value];
      continue;
    }
    const std::int64_t right = stack[--depth];
    std::int64_t& left = stack[depth - 1];
    left = operation == '+' ? left + right : operation == '*' ? left * right : left / right;
  }
  return stack[0];
}

void Plan::take(const Step& step, Slots& slots) {
  const std::vector<int>& arguments = step.arguments;
  if (step.names == Py_None) {
    Owned tuple = make_tuple(arguments.size(),
                             [&](std::size_t index) { return Py_NewRef(slots[arguments[index]]); });
    return slots.replace(step.slot, step.function == Py_None
                                        ? std::move(tuple)
                                        : Owned(PyObject_CallObject(step.function, tuple.get())));
  }
  // A frozen dataclass's own constructor takes as long as the rest of a call.
  const auto create = reinterpret_cast<newfunc>(PyType_GetSlot(&PyBaseObject_Type, Py_tp_new));
  Owned record(
      create(reinterpret_cast<PyTypeObject*>(step.function), Owned(PyTuple_New(0)).get(), nullptr));
  for (Py_ssize_t index = 0; index < std::ssize(arguments); ++index) {
    if (PyObject_GenericSetAttr(record.get(), item(step.names, index), slots[arguments[index]]) !=
        0)
      throw PythonError{};
  }
  slots.replace(step.slot, std::move(record));
}

bool Plan::provide(const Buffer& buffer, Signature& signature, const OnDevice& device) {
  std::array<std::int64_t, max_rank> sizes{};
  std::int64_t elements = 1;
  for (std::size_t axis = 0; axis < buffer.shape.size(); ++axis) {
    elements *= sizes.at(axis) = buffer.shape[axis].evaluate(signature.sizes());
  }
  const Shape shape = Shape(sizes).first(buffer.shape.size());
  const std::int64_t pitch = buffer.pitch ? buffer.pitch->evaluate(signature.sizes()) : 0;
  const std::int64_t padded = buffer.pitch ? columns_of(shape) * pitch : elements;
  Slots& slots = signature.slots;
  slots.bytes(buffer.slot) = padded * buffer.element_size;
  if (buffer.dtype != Py_None) {
    slots.replace(buffer.slot, buffer.pitch ? device.empty_columns(shape, pitch, buffer.dtype)
                                            : device.empty(shape, buffer.dtype));
    return true;
  }
  const DLTensor& given = slots.tensor(buffer.slot);
  if (!std::ranges::equal(shape_of(given), shape) || given.dtype.bits != 8 * buffer.element_size)
    return false;
  if (!buffer.pitch || elements == 0) return is_contiguous(given);
  return has_columns_apart(given, pitch) &&
         (padded == elements || elements_from(slots[buffer.slot], given) >= padded);
}

std::optional<Owned> Plan::run(Signature& signature) const {
  const Profiled profiled(label_);
  Slots& slots = signature.slots;
  for (PyObject* constant : constants_) slots.add(constant);
  for (const Step& step : before_) take(step, slots);
  {
    OnDevice device(signature.device());
    for (const Buffer& buffer : buffers_) {
      if (!provide(buffer, signature, device)) return {};
    }
    Call call(fields_, slots, device);
    kernel_(call);
  }
  for (const Step& step : after_) take(step, slots);
  return Owned(Py_NewRef(slots[result_]));
}

void Plan::explain(PyObject* arguments, PyObject* keywords) const {
  if (explain_ != Py_None) call(explain_, arguments, keywords);
}

}  // namespace fusenorm::python
