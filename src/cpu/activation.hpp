// The activations, forward and backward; `quantize` is the forward pass without one.
#pragma once

#include "core/activations.hpp"
#include "cpu/sink.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

using Functions = Activations<Math>;

inline void load_inputs(const ActivationProblem& problem, const Row& row, Buffer gate, Buffer up) {
  row.read_into(problem.gate, gate);
  if (problem.up) row.read_into(problem.up, up);
  if (problem.bias) row.read(problem.bias, [=](int64_t column, Floats b) { gate.add(column, b); });
}

inline void run(const ActivationForward& problem, const Task& task) {
  const Buffer values{task.buffer(0)}, up{task.buffer(1)};
  const float limit = problem.limit;
  const bool gated = static_cast<bool>(problem.up);
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    load_inputs(problem, row, values, up);
    if (problem.activated) {
      Functions::visit(problem.kind, [&](auto function) {
        row.each([=](int64_t column) {
          const Floats y = function(Math::at_most(values(column), limit)).value;
          values.put(column, gated ? y * Functions::clamp(up(column), limit) : y);
        });
      });
    }
    write_row(problem.sink, row, values, values, up);
  }
}

inline void run(const ActivationBackward& problem, const Task& task) {
  const Buffer gate{task.buffer(0)}, up{task.buffer(1)}, dy{task.buffer(2)};
  const Buffer dbias = start_partial(problem.sums.bias, problem.sums, task);
  const float limit = problem.limit;
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    load_inputs(problem, row, gate, up);
    row.read_into(problem.dy, dy);
    Functions::visit(problem.kind, [&](auto function) {
      if (!problem.up) {
        row.each([=](int64_t at) { gate.put(at, dy(at) * function(gate(at)).slope); });
        return;
      }
      row.each([=](int64_t column) {
        Floats dgate = gate(column);
        Floats dup = up(column);
        Functions::to_gradients(function, limit, dy(column), dgate, dup);
        gate.put(column, dgate);
        up.put(column, dup);
      });
    });
    if (dbias.data != nullptr) row.each([=](int64_t column) { dbias.add(column, gate(column)); });
    if (problem.dgate) row.write(problem.dgate, gate);
    if (problem.dup) row.write(problem.dup, up);
  }
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
