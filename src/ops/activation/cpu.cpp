// The activations, forward and backward.
#include "core/activations.hpp"
#include "cpu/paired_row.hpp"
#include "cpu/sink.hpp"
#include "ops/activation/problem.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {
namespace {

using Functions = Activations<Math>;

void load_inputs(const ActivationProblem& problem, const Row& row, Buffer gate, Buffer up) {
  row.read_into(problem.gate, gate);
  if (problem.up) row.read_into(problem.up, up);
  if (problem.bias) row.read(problem.bias, [=](int64_t column, Floats b) { gate.add(column, b); });
}

template <class Function>
FUSENORM_INLINE Floats gated_value(Function function, float limit, Floats gate, Floats up) {
  return function(Math::at_most(gate, limit)).value * Functions::clamp(up, limit);
}

// The usual call, in one pass, so that memory and arithmetic overlap.
void run_paired(const ActivationForward& problem, const Task& task) {
  Functions::visit(problem.kind, [&](auto function) {
    for (int64_t index = task.first_row; index < task.end_row; ++index) {
      const PairedRow row{problem.extent, index};
      const auto gate = row.view(problem.gate), up = row.view(problem.up);
      row.write(problem.sink.plain, [=, limit = problem.limit](int64_t column) {
        return gated_value(function, limit, gate(column), up(column));
      });
    }
  });
}

// The buffers may be the sources.
template <class AnyRow, class Function, class Source>
FUSENORM_INLINE void gated_gradients(const AnyRow& row, Function function, float limit, Source gate,
                                     Source up, Source dy, Buffer dgate, Buffer dup, Buffer y) {
  row.each([=](int64_t column) {
    Floats first = gate(column), second = up(column);
    const Floats result = Functions::to_gradients(function, limit, dy(column), first, second);
    if (y.data != nullptr) y.put(column, result);
    dgate.put(column, first);
    dup.put(column, second);
  });
}

void run_paired(const ActivationBackward& problem, const Task& task) {
  const Buffer dgate{task.buffer(0)}, dup{task.buffer(1)}, y{problem.y ? task.buffer(2) : nullptr};
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const PairedRow row{problem.extent, index};
    Functions::visit(problem.kind, [&](auto function) {
      gated_gradients(row, function, problem.limit, row.view(problem.gate), row.view(problem.up),
                      row.view(problem.dy), dgate, dup, y);
    });
    if (problem.dgate) row.write(problem.dgate, dgate);
    if (problem.dup) row.write(problem.dup, dup);
    if (problem.y) row.write(problem.y, y);
  }
}

}  // namespace

template <>
void kernel(const ActivationForward& problem, const Task& task) {
  const Buffer values{task.buffer(0)}, up{task.buffer(1)};
  const float limit = problem.limit;
  const bool gated = static_cast<bool>(problem.up);
  if (gated && !problem.bias && !problem.sink.fp8 &&
      PairedRow::takes(problem.extent, problem.gate, problem.up, problem.sink.plain)) {
    return run_paired(problem, task);
  }
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    load_inputs(problem, row, values, up);
    Functions::visit(problem.kind, [&](auto function) {
      row.each([=](int64_t column) {
        values.put(column, gated ? gated_value(function, limit, values(column), up(column))
                                 : function(Math::at_most(values(column), limit)).value);
      });
    });
    write_row(problem.sink, row, values, values, up);
  }
}

template <>
void kernel(const ActivationBackward& problem, const Task& task) {
  const Buffer gate{task.buffer(0)}, up{task.buffer(1)}, dy{task.buffer(2)};
  const Buffer dbias = start_partial(problem.sums.bias, problem.sums, task);
  if (problem.up && !problem.bias && dbias.data == nullptr &&
      PairedRow::takes(problem.extent, problem.gate, problem.up, problem.dy, problem.dgate,
                       problem.dup, problem.y)) {
    return run_paired(problem, task);
  }
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    load_inputs(problem, row, gate, up);
    row.read_into(problem.dy, dy);
    Functions::visit(problem.kind, [&](auto function) {
      if (problem.up)
        return gated_gradients(row, function, problem.limit, gate, up, dy, gate, up, dy);
      row.each([=](int64_t at) { gate.put(at, dy(at) * function(gate(at)).slope); });
    });
    if (dbias.data != nullptr) row.each([=](int64_t column) { dbias.add(column, gate(column)); });
    if (problem.dgate) row.write(problem.dgate, gate);
    if (problem.dup) row.write(problem.dup, up);
    if (problem.y) row.write(problem.y, dy);
  }
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
