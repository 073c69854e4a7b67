#include "ops/gated_norm/plan.hpp"

#include "cuda/classify.hpp"

namespace fusenorm::cuda {
namespace {

Access access_of(const GatedNorm& problem, Streams rows, Streams others) {
  if (problem.slice.width % vector_width != 0) return Access::ragged;
  return access_for(problem.extent, problem.terms.x.dtype, rows, others);
}

Plan in_slices(Plan plan, const GatedNorm& problem) {
  if (problem.slices >= short_limit)
    throw std::invalid_argument("group: expected under 2^31 slices");
  plan.geometry.slices = problem.slices;
  return plan;
}

}  // namespace

Plan plan_for(const GatedNormForward& problem, const Gpu& gpu) {
  const Stream& x = problem.terms.x;
  const Access access = access_of(problem, {&x, &problem.gate, &problem.sink.plain},
                                  {&problem.weight, &problem.sink.fp8});
  Plan plan = plan_forward(problem.slice, access, x.dtype, problem.sink, true, {}, gpu);
  plan.choice.set(gated_norm::with_fp8, static_cast<bool>(problem.sink.fp8));
  return in_slices(plan, problem);
}

Plan plan_for(const GatedNormBackward& problem, const Gpu& gpu) {
  const Access access = access_of(
      problem, {&problem.terms.x, &problem.gate, &problem.dy, &problem.dx, &problem.dgate},
      {&problem.weight});
  Plan plan = plan_summing(problem.slice, access, problem.terms.x.dtype, gpu);
  plan.geometry.row_blocks = problem.sums.partial_rows;  // the workspace is sized for whole rows
  return in_slices(plan, problem);
}

}  // namespace fusenorm::cuda
