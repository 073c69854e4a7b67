#include "ops/moe/plan.hpp"

#include "cuda/classify.hpp"

namespace fusenorm::cuda {
namespace {

// `extent` has the most rows of any stream.
Plan independent_segments(const Extent& extent, int64_t rows, DType dtype, Streams streams) {
  Plan plan{.geometry = cover(extent.width, general_vectors, small_block / warp_lanes, small_block),
            .choice = choose(access_for(extent, dtype, streams, {}), dtype)};
  plan.geometry.row_blocks = divide_up<int64_t>(rows, plan.geometry.teams);
  return plan;
}

Plan plan_moves(const MoeScatter& problem, const Gpu& gpu) {
  const DType dtype = problem.x.dtype;
  const Streams rows{&problem.x, &problem.y, &problem.sink.plain};
  const bool reduces = static_cast<bool>(problem.dweights);
  if (!reduces && !problem.sink.fp8)
    return independent_segments(problem.extent, problem.tokens.rows, dtype, rows);
  const Access access = access_for(problem.extent, dtype, rows, {&problem.sink.fp8});
  Plan plan = plan_forward(problem.extent, access, dtype, problem.sink, reduces, {}, gpu);
  plan.choice.set(moe::with_fp8, static_cast<bool>(problem.sink.fp8));
  plan.choice.set(moe::with_dweights, reduces);
  plan.geometry.rows_ahead = rows_ahead(problem.extent, size_of(dtype), gpu);
  return plan;
}

}  // namespace

Plan plan_for(const MoeRoute& problem, const Gpu& /*gpu*/) {
  const int warps = std::clamp(divide_up(problem.slots, 4 * warp_lanes), 1, moe::most_route_warps);
  return {.geometry = {.warps = warps, .row_blocks = problem.experts}};
}

Plan plan_for(const MoeScatter& problem, const Gpu& gpu) {
  Plan plan = plan_moves(problem, gpu);
  plan.geometry.row_blocks += moe::searching_blocks(problem);
  return plan;
}

Plan plan_for(const MoeCombine& problem, const Gpu& /*gpu*/) {
  return independent_segments(problem.permuted, problem.extent.rows, problem.y.dtype,
                              {&problem.y, &problem.out});
}

Plan plan_for(const MoeBias& problem, const Gpu& /*gpu*/) {
  return independent_segments(problem.extent, problem.extent.rows, problem.y.dtype,
                              {&problem.y, &problem.bias});
}

}  // namespace fusenorm::cuda
