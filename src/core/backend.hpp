// Hands a checked problem to the back end of its device.
#pragma once

#include "core/problems.hpp"
#include "cpu/threads.hpp"
#include "cuda/plan.hpp"

namespace fusenorm {

// Of each of `totals` sums over rows. This sets their order, so it depends on the shape alone.
int64_t partial_rows(Device device, int64_t rows, int64_t width, int64_t totals);

inline int64_t partial_pitch(int64_t width) { return round_up(width, 16); }

// The workspace for one gradient that is summed over the rows.
std::size_t partial_bytes(Device device, int64_t rows, int64_t width, int64_t totals);

// Include the operation's plan.hpp, which declares its `plan_for` and `launch_planned`.
template <class Problem>
void run(const Problem& problem, const Context& context) {
  const Extent& extent = problem.extent;
  const ColumnSums* sums = nullptr;
  if constexpr (requires { problem.sums; }) {
    if (problem.sums && problem.sums.totals != 0) sums = &problem.sums;
  }
  const bool idle = extent.width == 0 || (extent.rows == 0 && sums == nullptr);
  if (context.device == Device::cuda) {
#ifdef FUSENORM_WITHOUT_CUDA
    throw DeviceError("fusenorm was built without CUDA: build it again with nvcc on PATH");
#else
    if (idle) return;
    const cuda::DeviceScope device(context);
    if (extent.rows != 0) launch_planned(problem, plan_for(problem, device.gpu()), device);
    if (sums != nullptr) cuda::launch_column_sums(*sums, extent.width, device);
#endif
  } else if (!idle) {
    if (extent.rows != 0) cpu::run(problem, sums == nullptr ? 0 : sums->partial_rows, context);
    if (sums != nullptr) cpu::finish(*sums, extent.width);
  }
}

}  // namespace fusenorm
