// The casts with row scales, a row at a time.
#include "core/activations.hpp"
#include "cpu/sink.hpp"
#include "ops/row_fp8/problem.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {
namespace {

// The rows past x's last are zeros.
template <class Problem>
void read_padded(const Problem& problem, int64_t index, Buffer values) {
  const Extent real{.rows = problem.rows, .width = problem.extent.width};
  if (index < real.rows) return Row{real, index}.read_into(problem.x, values);
  __builtin_memset(values.data, 0, real.width * sizeof(float));
}

void activate(const RowCast& problem, int64_t index, Buffer values) {
  const Extent real{.rows = problem.rows, .width = problem.extent.width};
  Activations<Math>::visit(problem.kind, [&](auto function) {
    Row{real, index}.read(problem.up, [=, dtype = problem.x.dtype](int64_t at, Floats up) {
      values.put(at, round_to(dtype, function(values(at)).value * up));
    });
  });
}

// `largest` has the columns' magnitudes so far.
void round_and_raise(const Row& row, DType rounding, Buffer values, Buffer largest) {
  row.each([=](int64_t at) {
    values.put(at, round_to(rounding, values(at)));
    largest.put(at, larger_magnitude(largest(at), Math::absolute(values(at))));
  });
}

void write_exponents(Buffer largest, int64_t width, const Exponents& exponents, int64_t row) {
  for (int64_t column = 0; column < width; ++column)
    exponents.data[row * width + column] = scale_exponent(largest.data[column]);
}

template <class Problem>
void cast_row(const Problem& problem, int64_t index, Buffer values, float largest) {
  const GroupScale chosen = row_scale(largest);
  problem.scales[index] = chosen.scale;
  const Row row{problem.extent, index};
  row.write_as<E4M3>(problem.data, [=](int64_t at) { return values(at) * chosen.multiplier; });
}

// Of the rows that read(index, buffer) gives. The codes of kBand rows wait in scratch memory, so
// that each column gets them in one visit. That takes the task's first 2 + kBand / 4 buffers.
template <int kBand = product_multiple, class Read>
void cast_columns(const ColumnCast& problem, const Task& task, Read read) {
  const int64_t width = problem.extent.width;
  const Buffer values{task.buffer(0)}, multipliers{task.buffer(1)};
  const Stream waiting{
      .data = reinterpret_cast<char*>(task.buffer(2)), .row_stride = width, .column_stride = 1};
  for (int64_t column = 0; column < width; ++column)
    multipliers.data[column] = multiplier_of(problem.scales[column]);
  for (int64_t top = task.first_row; top < task.end_row; top += kBand) {
    const Extent band{.rows = smaller<int64_t>(kBand, task.end_row - top), .width = width};
    for (int64_t row = 0; row < band.rows; ++row) {
      read(top + row, values);
      Row{band, row}.write_as<E4M3>(waiting,
                                    [=](int64_t at) { return values(at) * multipliers(at); });
    }
    for (int64_t column = 0; column < width; ++column) {
      char* target = problem.data.data + column * problem.data.row_stride + top;
      for (int64_t row = 0; row < band.rows; ++row)
        target[row] = waiting.data[row * width + column];
    }
  }
}

}  // namespace

template <>
void kernel(const RowCast& problem, const Task& task) {
  const int64_t width = problem.extent.width;
  const Buffer values{task.buffer(0)}, largest{task.buffer(1)};
  __builtin_memset(largest.data, 0, width * sizeof(float));
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    read_padded(problem, index, values);
    if (problem.up && index < problem.rows) activate(problem, index, values);
    round_and_raise({problem.extent, index}, problem.rounding, values, largest);
    if (problem.data) cast_row(problem, index, values, largest_magnitude(values, 0, width));
  }
  if (problem.exponents.data != nullptr)
    write_exponents(largest, width, problem.exponents, task.index);
}

template <>
void kernel(const ColumnScales& problem, const Task& /*task*/) {
  const int64_t width = problem.extent.width;
  for (int64_t column = 0; column < width; ++column) {
    uint8_t exponent = 0;
    for (int64_t row = 0; row < problem.exponents.rows; ++row)
      exponent = larger(exponent, problem.exponents.data[row * width + column]);
    problem.scales[column] = Scales::from_exponent(exponent);
  }
}

template <>
void kernel(const ColumnCast& problem, const Task& task) {
  cast_columns(problem, task,
               [&](int64_t index, Buffer values) { read_padded(problem, index, values); });
}

template <>
void kernel(const BothCasts& problem, const Task& task) {
  cast_columns(problem.columns, task, [&](int64_t index, Buffer values) {
    read_padded(problem.columns, index, values);
    cast_row(problem, index, values, problem.largest[index]);
  });
}

template <>
void kernel(const GatedCast& problem, const Task& task) {
  const int64_t rows = problem.extent.rows, width = problem.extent.width;
  const Extent real{.rows = problem.columns.rows, .width = width};
  const DType dtype = problem.dy.dtype;
  const Buffer gate{task.buffer(4)}, up{task.buffer(5)};
  const Buffer largest[] = {{task.buffer(6)}, {task.buffer(7)}};
  for (const Buffer buffer : largest) __builtin_memset(buffer.data, 0, width * sizeof(float));
  cast_columns<8>(problem.columns, task, [&](int64_t index, Buffer y) {
    read_padded(problem.columns, index, y);  // the gate, until y takes its place
    problem.maxima.data[index] = problem.maxima.data[rows + index] = 0;
    if (index >= real.rows) return;
    const Row row{real, index};
    row.read_into(problem.up, up);
    Activations<Math>::visit(problem.kind, [&](auto function) {
      row.read(problem.dy, [=](int64_t at, Floats dy) {
        Floats first = y(at), second = up(at);
        y.put(at, round_to(dtype,
                           Activations<Math>::to_gradients(function, no_limit, dy, first, second)));
        gate.put(at, first);
        up.put(at, second);
      });
    });
    for (int which = 0; which < 2; ++which) {
      const Buffer values = which == 0 ? gate : up;
      row.write(which == 0 ? problem.dgate : problem.dup, values);
      round_and_raise(row, dtype, values, largest[which]);
      problem.maxima.data[which * rows + index] = largest_magnitude(values, 0, width);
    }
  });
  for (int which = 0; which < 2; ++which)
    write_exponents(largest[which], width, problem.exponents, 2 * task.index + which);
}

template <>
void kernel(const RowMaxima& problem, const Task& /*task*/) {
  // A task has whole rows, so there is one run.
  __builtin_memcpy(problem.largest, problem.maxima.data, problem.extent.width * sizeof(float));
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
