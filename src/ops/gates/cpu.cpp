// One element at a time. Only tests replay steps on a CPU, and its scan takes far longer than a
// gate.
#include "cpu/row.hpp"
#include "ops/gates/problem.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

template <>
void kernel(const HeadScaling& problem, const Task& task) {
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const auto row = static_cast<unsigned>(index);
    const float factor = problem.factors.read(problem.at(problem.factors, row));
    const char* xs = problem.at(problem.x, row);
    const char* others = problem.other ? problem.at(problem.other, row) : nullptr;
    char* ys = problem.at(problem.y, row);
    float dot = 0;
    for (int64_t i = 0; i < problem.extent.width; ++i) {
      const float x = problem.x.read(xs + i * problem.x.strides[3]);
      const float other = others ? problem.other.read(others + i * problem.other.strides[3]) : 0.0F;
      dot += x * other;
      problem.y.write(ys + i * problem.y.strides[3], x * factor + (problem.dots ? 0.0F : other));
    }
    if (problem.dots) problem.dots.write(problem.at(problem.dots, row), dot);
  }
}

template <>
void kernel(const ConvStep& problem, const Task& task) {
  for (int64_t row = task.first_row; row < task.end_row; ++row) {
    for (int64_t channel = 0; channel < problem.extent.width; ++channel)
      problem.advance(row, channel);
  }
}

template <>
void kernel(const RecurrenceStep& problem, const Task& task) {
  const int64_t keys = problem.key_width, values = problem.value_width;
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const int64_t row = index / problem.heads;
    const auto head = static_cast<int>(index % problem.heads);
    const Gates gates = problem.gates(row, head);
    const auto of_key = [&](const Array& array, int64_t d) {
      return array.read(array.at(row, head / problem.group, d));
    };
    float* state = problem.state_of(index);
    for (int64_t column = 0; column < values; ++column) {
      const auto place = [&](int64_t d) {
        return problem.beta ? d * values + column : column * keys + d;
      };
      ColumnDots sums;
      for (int64_t d = 0; d < keys; ++d)
        sums.add(of_key(problem.q, d), of_key(problem.k, d), state ? state[place(d)] : 0.0F);
      const float value = problem.v.read(problem.v.at(row, head, column));
      const auto [y, written] = problem.beta ? problem.delta_column(gates, sums, value)
                                             : RecurrenceStep::scan_column(gates, sums, value);
      problem.y.write(problem.y.at(row, head, column), y);
      for (int64_t d = 0; state && d < keys; ++d)
        state[place(d)] = gates.decay * state[place(d)] + of_key(problem.k, d) * written;
    }
  }
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
