// FP8 data times its scales.
#pragma once

#include "cpu/row.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

inline void run(const Dequantize& problem, const Task& task) {
  const Buffer values{task.buffer(0)};
  const Scales scales = problem.scales;
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    with_format(problem.fp8.dtype, [&]<class Format>(Format) {
      row.read_as<Format>(problem.fp8, [&](int64_t column, Floats data) {
        values.put(column, data * scales.read(index, column >> scales.group_shift));
      });
    });
    row.write(problem.out, values);
  }
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
