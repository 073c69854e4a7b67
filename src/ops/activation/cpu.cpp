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

template <class AnyRow>
void run_scaled(const ActivationBackward& problem, const Task& task) {
  const Buffer gate{task.buffer(0)}, up{task.buffer(1)}, dy{task.buffer(2)}, y{task.buffer(3)};
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const AnyRow row{problem.extent, index};
    const float scale = cleaned(problem.extent.at<float>(problem.row_scale, index));
    row.read_into(problem.gate, gate);
    row.read_into(problem.up, up);
    row.read(problem.dy, [=](int64_t column, Floats unscaled) {
      dy.put(column, unscaled);
      y.put(column, unscaled * scale);
    });
    Functions::visit(problem.kind, [&](auto function) {
      gated_gradients(row, function, problem.limit, gate, up, y, gate, up, y);
    });
    if (problem.dgate) row.write(problem.dgate, gate);
    if (problem.dup) row.write(problem.dup, up);
    if (problem.y) row.write(problem.y, [=](int64_t column) { return y(column) * scale; });
    const float total = row.sum([=](int64_t column) { return dy(column) * y(column); }, gate);
    if (problem.drow_scale) problem.extent.at<float>(problem.drow_scale, index) = total;
  }
}

// The rarer options

// Whether a stream of every other element, and the one between them, are one dense row.
bool is_dense_pair(const ActivationProblem& problem, const Stream& first) {
  return problem.interleaved && first.column_stride == 2 * size_of(first.dtype);
}

Stream pairs_of(Stream first) {
  first.column_stride /= 2;
  return first;
}

Extent twice_as_wide(Extent extent) {
  extent.width *= 2;
  return extent;
}

// Uses the task's first two buffers for the results, and the last two for itself.
void load_halves(const ActivationProblem& problem, const Row& row, const Task& task) {
  const Buffer gate{task.buffer(0)}, up{task.buffer(1)}, both{task.buffer(scratch_rows - 2)};
  if (!is_dense_pair(problem, problem.gate)) return load_inputs(problem, row, gate, up);
  Row{twice_as_wide(row.extent), row.row}.read_into(pairs_of(problem.gate), both);
  row.each([=](int64_t column) {
    gate.put(column, every_other<0>(both(2 * column), both(2 * column + lanes)));
    up.put(column, every_other<1>(both(2 * column), both(2 * column + lanes)));
  });
}

void run_with_options(const ActivationForward& whole, const Task& task) {
  const Buffer values{task.buffer(0)}, up{task.buffer(1)};
  const DType rounding = whole.round_activation ? whole.gate.dtype : DType::float32;
  const int64_t each = whole.counts == nullptr ? whole.extent.rows : whole.rows_each;
  for (int64_t expert = task.first_row / each; expert * each < task.end_row; ++expert) {
    const ActivationForward problem = whole.of_expert(expert);
    const int64_t end = smaller(problem.extent.rows, task.end_row - expert * each);
    for (int64_t index = larger<int64_t>(task.first_row - expert * each, 0); index < end; ++index) {
      const Row row{problem.extent, index};
      load_halves(problem, row, task);
      Functions::visit(problem.kind, problem.gating, [&](auto function) {
        row.each([=, gating = problem.gating](int64_t column) {
          values.put(column, round_to(rounding, function(values(column)).value) *
                                 Functions::factor(gating, up(column)));
        });
      });
      write_row(problem.sink, row, values, values, up);
    }
  }
}

void run_with_options(const ActivationBackward& problem, const Task& task) {
  const Buffer gate{task.buffer(0)}, up{task.buffer(1)};
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    load_halves(problem, row, task);
    Functions::visit(problem.kind, problem.gating, [&](auto function) {
      row.read(problem.dy, [=, gating = problem.gating](int64_t column, Floats dy) {
        Floats first = gate(column), second = up(column);
        Functions::to_gradients(function, gating, dy, first, second);
        gate.put(column, first);
        up.put(column, second);
      });
    });
    if (is_dense_pair(problem, problem.dgate)) {
      Row{twice_as_wide(row.extent), index}.write(pairs_of(problem.dgate), [=](int64_t column) {
        return alternating(gate(column / 2), up(column / 2));
      });
    } else {
      if (problem.dgate) row.write(problem.dgate, gate);
      if (problem.dup) row.write(problem.dup, up);
    }
  }
}

}  // namespace

template <>
void kernel(const ActivationForward& problem, const Task& task) {
  if (problem.has_options) return run_with_options(problem, task);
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
  if (problem.has_options) return run_with_options(problem, task);
  const Buffer gate{task.buffer(0)}, up{task.buffer(1)}, dy{task.buffer(2)};
  const Buffer dbias = start_partial(problem.sums.bias, problem.sums, task);
  const bool paired =
      problem.up && PairedRow::takes(problem.extent, problem.gate, problem.up, problem.dy,
                                     problem.dgate, problem.dup, problem.y);
  if (problem.row_scale)
    return paired ? run_scaled<PairedRow>(problem, task) : run_scaled<Row>(problem, task);
  if (paired) return run_paired(problem, task);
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
