#include "ops/activation/plan.hpp"

#include "cuda/classify.hpp"

namespace fusenorm::cuda {

Plan plan_for(const ActivationForward& problem, const Gpu& gpu) {
  const DType dtype = problem.gate.dtype;
  const Access access =
      access_for(problem.extent, dtype, {&problem.gate, &problem.up, &problem.sink.plain},
                 {&problem.bias, &problem.sink.fp8});
  Plan plan = plan_forward(problem.extent, access, dtype, problem.sink, false, {}, gpu);
  plan.choice.set(activation::gated, static_cast<bool>(problem.up));
  plan.choice.set(activation::with_fp8, static_cast<bool>(problem.sink.fp8));
  return plan;
}

Plan plan_for(const ActivationBackward& problem, const Gpu& /*gpu*/) {
  const Extent& extent = problem.extent;
  const Access access = access_for(
      extent, problem.gate.dtype,
      {&problem.gate, &problem.up, &problem.dy, &problem.dgate, &problem.dup, &problem.y},
      {&problem.bias});
  Plan plan{.choice = choose(access, problem.gate.dtype)};
  plan.choice.set(activation::gated, static_cast<bool>(problem.up));
  plan.choice.set(activation::with_result, static_cast<bool>(problem.y));
  if (problem.sums.bias.total) {
    plan.geometry = summing_geometry(extent.rows, extent.width);
  } else {
    plan.geometry = cover(extent.width, general_vectors, small_block / warp_lanes, small_block);
    plan.geometry.row_blocks = divide_up<int64_t>(extent.rows, plan.geometry.teams);
  }
  return plan;
}

}  // namespace fusenorm::cuda
