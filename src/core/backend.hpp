// Hands a checked problem to the back end of its device.
#pragma once

#include <algorithm>
#include <span>

#include "core/problems.hpp"
#include "cpu/threads.hpp"
#include "cuda/plan.hpp"

namespace fusenorm {

// Of each of `totals` sums over rows. This sets their order, so it depends on the shape alone.
int64_t partial_rows(Device device, int64_t rows, int64_t width, int64_t totals);

inline int64_t partial_pitch(int64_t width) { return round_up(width, 16); }

// The workspace for one gradient that is summed over the rows.
std::size_t partial_bytes(Device device, int64_t rows, int64_t width, int64_t totals);

// Include the operation's plan.hpp, which declares its `plan_for` and `launch_planned`. `tasks` is
// that of `cpu::run_tasks`, and `sums` are added up after the kernel.
template <class Problem>
void run(const Problem& problem, const Context& context, int64_t tasks,
         std::span<const ColumnSums> sums) {
  const Extent& extent = problem.extent;
  const auto wanted = [](const ColumnSums& sum) { return sum && sum.totals != 0; };
  const bool idle = extent.width == 0 || (extent.rows == 0 && std::ranges::none_of(sums, wanted));
  if (context.device == Device::cuda) {
#ifdef FUSENORM_WITHOUT_CUDA
    throw DeviceError("fusenorm was built without CUDA: build it again with nvcc on PATH");
#else
    if (idle) return;
    const cuda::DeviceScope device(context);
    if (extent.rows != 0) launch_planned(problem, plan_for(problem, device.gpu()), device);
    for (const ColumnSums& sum : sums) {
      if (wanted(sum)) cuda::launch_column_sums(sum, extent.width, device);
    }
#endif
  } else if (!idle) {
    if (extent.rows != 0) cpu::run(problem, tasks, context);
    for (const ColumnSums& sum : sums) {
      if (wanted(sum)) cpu::finish(sum, extent.width);
    }
  }
}

template <class Problem>
void run(const Problem& problem, const Context& context) {
  if constexpr (requires { problem.sums; }) {
    run(problem, context, problem.sums ? problem.sums.partial_rows : 0, {&problem.sums, 1});
  } else {
    run(problem, context, 0, {});
  }
}

}  // namespace fusenorm
