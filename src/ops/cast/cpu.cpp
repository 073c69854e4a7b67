// The FP8 casts: by rows, and in tiles of 128 by 128.
#include "cpu/sink.hpp"
#include "ops/cast/problem.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {
namespace {

void cast_tile(const TileCast& problem, int64_t down, int64_t across, const Task& task) {
  constexpr int64_t side = TileCast::side;
  const int64_t top = down * side, left = across * side;
  const Extent tile{.rows = smaller(side, problem.matrix.rows - top),
                    .width = smaller(side, problem.matrix.width - left)};
  const auto corner = [&](Stream stream) {
    stream.data += top * stream.row_stride + left * stream.column_stride;
    return stream;
  };
  const auto values = [&](int64_t row) { return Buffer{task.buffer(0) + row * side}; };
  const Buffer largest{task.buffer(1)}, multipliers{task.buffer(2)};

  __builtin_memset(largest.data, 0, side * sizeof(float));
  for (int64_t row = 0; row < tile.rows; ++row) {
    Row{tile, row}.read(corner(problem.x), [=, kept = values(row)](int64_t column, Floats value) {
      kept.put(column, value);
      largest.put(column, larger_magnitude(largest(column), Math::absolute(value)));
    });
  }
  const float overall = largest_magnitude(largest, 0, side);
  for (int64_t column = 0; column < side; ++column) {
    const GroupScale chosen =
        choose_scale(problem.per_column ? largest.data[column] : overall, problem.scales);
    multipliers.data[column] = chosen.multiplier;
    if (column < (problem.per_column ? tile.width : 1)) {
      problem.scales.write(down, problem.per_column ? left + column : across, chosen.scale);
    }
  }

  for (int64_t row = 0; row < side; ++row) {
    const bool real = row < tile.rows;
    const auto scaled = [&](int64_t at) {
      return (real ? values(row)(at) : Floats{}) * multipliers(at);
    };
    if (problem.data && real) Row{tile, row}.write_as<E4M3>(corner(problem.data), scaled);
    if (!problem.transposed) continue;
    const int64_t pitch = problem.transposed.row_stride;
    const Stream column{.data = problem.transposed.data + left * pitch + top + row,
                        .column_stride = pitch};
    Row{tile, 0}.write_as<E4M3>(column, scaled);
  }
}

}  // namespace

template <>
void kernel(const Quantize& problem, const Task& task) {
  const Buffer values{task.buffer(0)}, scratch{task.buffer(1)};
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    row.read_into(problem.x, values);
    write_row(problem.sink, row, values, values, scratch);
  }
}

template <>
void kernel(const Dequantize& problem, const Task& task) {
  const Buffer values{task.buffer(0)};
  const Scales scales = problem.scales;
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    const auto put = [&](int64_t column, Floats data) {
      if (column >= problem.extent.width) return;
      const Floats scaled = data * scales.read_any(index, column >> scales.group_shift);
      values.put(column, scales.is_fp4() ? scaled * scales.overall() : scaled);
    };
    if (scales.is_fp4()) {
      Row{halved(row.extent), index}.read_as<Codes>(problem.fp8, [&](int64_t byte, Floats bits) {
        const auto codes = reinterpret_bits<Words>(bits);
        const Floats even = decode<E2M1, Floats>(codes & 15U),
                     odd = decode<E2M1, Floats>(codes >> 4);
        put(2 * byte, alternating(even, odd));
        put(2 * byte + lanes, alternating<1>(even, odd));
      });
    } else {
      with_format(problem.fp8.dtype,
                  [&]<class Type>(Type) { row.read_as<Type>(problem.fp8, put); });
    }
    row.write(problem.out, values);
  }
}

template <>
void kernel(const TileCast& problem, const Task& task) {
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    cast_tile(problem, index / problem.tiles_across, index % problem.tiles_across, task);
  }
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
