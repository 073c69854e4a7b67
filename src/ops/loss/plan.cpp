#include "ops/loss/plan.hpp"

#include "cuda/classify.hpp"

namespace fusenorm::cuda {
namespace {

// The number of warps sets the order of the sums, so it depends on the classes alone.
Plan one_block_a_row(const Loss& problem, Streams rows) {
  const DType dtype = problem.logits.dtype;
  const bool uniform = access_for(problem.extent, dtype, rows, {}) == Access::uniform;
  const auto warps = divide_up<int64_t>(problem.extent.width, int64_t{2} * loss::stretch);
  Plan plan{.geometry = {.warps = static_cast<int>(smaller<int64_t>(warps, loss::most_warps)),
                         .row_blocks = problem.extent.rows},
            .choice = choose(uniform ? Access::uniform : Access::ragged, dtype)};
  plan.choice.vectors = loss::vectors;
  plan.choice.set(loss::capped, problem.capped);
  return plan;
}

}  // namespace

Plan plan_for(const LossForward& problem, const Gpu& /*gpu*/) {
  return one_block_a_row(problem, {&problem.logits});
}

Plan plan_for(const LossBackward& problem, const Gpu& /*gpu*/) {
  return one_block_a_row(problem, {&problem.logits, &problem.dlogits});
}

Plan plan_for(const LossTotal& /*problem*/, const Gpu& /*gpu*/) {
  return {.geometry = {.warps = loss::total_threads / warp_lanes}};
}

}  // namespace fusenorm::cuda
