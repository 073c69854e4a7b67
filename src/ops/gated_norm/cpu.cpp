// gated_rms_norm, forward and backward. kernels.cu has the formulas.
//
// Slices are taken in rising order, so what a slice's last vector writes past its end is
// overwritten by the next one.
#include "core/activations.hpp"
#include "cpu/norm.hpp"
#include "cpu/sink.hpp"
#include "ops/gated_norm/problem.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

template <>
void kernel(const GatedNormForward& problem, const Task& task) {
  const Buffer values{task.buffer(0)}, scratch{task.buffer(1)}, weight{task.buffer(2)};
  const Buffer gate{task.buffer(3)}, n{task.buffer(4)};
  const DType dtype = problem.terms.x.dtype;
  const DType early_rounding = problem.round_before_weight ? dtype : DType::float32;
  const bool gate_first = problem.gate_first;
  const int64_t width = problem.slice.width;
  load_weight(problem, weight);

  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    row.read(problem.gate,
             [=](int64_t at, Floats g) { gate.put(at, Activations<Math>::silu(g).value); });
    row.read(problem.terms.x,
             [=](int64_t at, Floats x) { values.put(at, gate_first ? x * gate(at) : x); });
    for (int64_t slice = 0; slice < problem.slices; ++slice) {
      const Buffer part = values.from(slice * width), target = n.from(slice * width);
      const Row columns{problem.slice, index};
      const float r = inverse_root(columns, part, problem.divisor, problem.eps, scratch);
      if (problem.statistics != nullptr) *problem.saved_slice(index, slice) = r;
      columns.each([=](int64_t at) { target.put(at, part(at) * r); });
    }
    const auto result = [=](int64_t column) {
      const Floats y = round_to(early_rounding, n(column)) * weight(column);
      return gate_first ? y : round_to(dtype, y) * gate(column);
    };
    write_row(problem.sink, row, result, values, scratch);
  }
}

template <>
void kernel(const GatedNormBackward& problem, const Task& task) {
  const Buffer n{task.buffer(0)}, g{task.buffer(1)}, weight{task.buffer(2)},
      scratch{task.buffer(3)};
  const Buffer x{task.buffer(4)}, gate{task.buffer(5)}, slope{task.buffer(6)}, dv{task.buffer(7)};
  const Buffer dweight = start_partial(problem.sums.weight, problem.sums, task);
  const bool gate_first = problem.gate_first;
  const int64_t width = problem.slice.width;
  load_weight(problem, weight);

  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    row.read_into(problem.terms.x, x);
    row.read(problem.gate, [=](int64_t column, Floats value) {
      const Activated<Floats> activated = Activations<Math>::silu(value);
      gate.put(column, activated.value);
      slope.put(column, activated.slope);
    });
    for (int64_t slice = 0; slice < problem.slices; ++slice) {
      Row{problem.slice, index}.each([=, r = *problem.saved_slice(index, slice)](int64_t offset) {
        const int64_t at = slice * width + offset;
        n.put(at, (gate_first ? x(at) * gate(at) : x(at)) * r);
      });
    }
    row.read(problem.dy, [=](int64_t column, Floats dy) {
      const Floats d = gate_first ? dy : dy * gate(column);
      if (dweight.data != nullptr) dweight.add(column, d * n(column));
      g.put(column, d * weight(column));
      slope.put(column, slope(column) * (gate_first ? x(column) : dy * n(column) * weight(column)));
    });
    for (int64_t slice = 0; slice < problem.slices; ++slice) {
      const int64_t start = slice * width;
      const float r = *problem.saved_slice(index, slice);
      through_norm(problem, Row{problem.slice, index}, n.from(start), g.from(start), r,
                   dv.from(start), scratch);
    }
    if (problem.dgate) {
      row.write(problem.dgate,
                [=](int64_t at) { return gate_first ? dv(at) * slope(at) : slope(at); });
    }
    if (problem.dx) {
      row.write(problem.dx, [=](int64_t at) { return gate_first ? dv(at) * gate(at) : dv(at); });
    }
  }
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
