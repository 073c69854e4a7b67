#include "ops/activation/plan.hpp"

#include "cuda/classify.hpp"

namespace fusenorm::cuda {
namespace {

// Interleaved 16-bit halves move in pairs, and so count as dense, if the rest is uniform.
Access access_of(const ActivationProblem& problem, Stream dgate, Stream dup, Streams results,
                 Streams others) {
  Stream gate = problem.gate, up = problem.up;
  const bool paired = problem.interleaved && size_of(gate.dtype) == 2 && gate.column_stride == 4 &&
                      (!dgate || dgate.column_stride == 4);
  if (paired) {
    gate.column_stride = dgate.column_stride = 2;
    up = dup = {};
  }
  const Access access =
      std::max(access_for(problem.extent, gate.dtype, {&gate, &up, &dgate, &dup}, others),
               access_for(problem.extent, gate.dtype, results, {}));
  return problem.interleaved && !(paired && access == Access::uniform) ? Access::ragged : access;
}

// Enough blocks for one expert with all the tokens to fill the card, but few enough that those of
// the idle experts end at once.
void share_among_experts(Geometry& geometry, const ActivationForward& problem) {
  const int64_t experts = problem.extent.rows / problem.rows_each;
  if (experts >= short_limit) throw std::invalid_argument("counts: expected under 2^31 experts");
  geometry.slices = static_cast<unsigned>(experts);
  geometry.row_blocks = std::min(divide_up<int64_t>(problem.rows_each, geometry.teams),
                                 std::max<int64_t>(8192 / experts, 128));
}

}  // namespace

Plan plan_for(const ActivationForward& problem, const Gpu& gpu) {
  const DType dtype = problem.gate.dtype;
  Access access =
      access_of(problem, {}, {}, {&problem.sink.plain}, {&problem.bias, &problem.sink.fp8});
  if (problem.interleaved && problem.sink.rounding != dtype) access = Access::ragged;
  const Room room{.most_threads =
                      problem.has_options ? activation::options_threads : forward_threads};
  Plan plan = plan_forward(problem.extent, access, dtype, problem.sink, false, room, gpu);
  plan.choice.ragged |= problem.interleaved && !plan.choice.is_typed();
  if (problem.counts != nullptr) share_among_experts(plan.geometry, problem);
  plan.choice.set(activation::gated, static_cast<bool>(problem.up));
  plan.choice.set(activation::with_fp8, static_cast<bool>(problem.sink.fp8));
  return plan;
}

Plan plan_for(const ActivationBackward& problem, const Gpu& /*gpu*/) {
  const Extent& extent = problem.extent;
  const Access access =
      access_of(problem, problem.dgate, problem.dup, {&problem.dy, &problem.y}, {&problem.bias});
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
