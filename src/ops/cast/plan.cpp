#include "ops/cast/plan.hpp"

#include "cuda/classify.hpp"

namespace fusenorm::cuda {

Plan plan_for(const Quantize& problem, const Gpu& gpu) {
  const DType dtype = problem.x.dtype;
  const Access access = access_for(problem.extent, dtype, {&problem.x}, {&problem.sink.fp8});
  Plan plan = plan_forward(problem.extent, access, dtype, problem.sink, false, {.streams = 1}, gpu);
  if (problem.sink.scales.per_row)
    plan.geometry.rows_ahead = rows_ahead(problem.extent, size_of(dtype), gpu);
  return plan;
}

Plan plan_for(const Dequantize& problem, const Gpu& gpu) {
  const DType dtype = problem.out.dtype;
  const Access access = access_for(problem.extent, dtype, {&problem.out}, {&problem.fp8});
  Plan plan = plan_forward(problem.extent, at_most_mixed(access), dtype, {}, false, {}, gpu);
  plan.choice.set(casts::from_e5m2, problem.fp8.dtype == DType::float8_e5m2);
  plan.choice.set(casts::from_int8, problem.fp8.dtype == DType::int8);
  plan.choice.set(casts::from_fp4, problem.scales.is_fp4());
  return plan;
}

Plan plan_for(const TileCast& problem, const Gpu& /*gpu*/) {
  const DType dtype = problem.x.dtype;
  const bool uniform =
      access_for(problem.matrix, dtype, {&problem.x}, {&problem.data}) == Access::uniform;
  Choice choice = choose(uniform ? Access::uniform : Access::ragged, dtype);
  choice.vectors = 1;
  return {{.warps = casts::tile_threads / warp_lanes,
           .segments = static_cast<int>(problem.tiles_across),
           .row_blocks = problem.scales.rows},
          choice};
}

}  // namespace fusenorm::cuda
