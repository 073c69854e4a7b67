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

// Nothing is summed, so a row may have many blocks. One that walked all of it would be 5% slower.
Plan plan_for(const LossBackward& problem, const Gpu& /*gpu*/) {
  Plan plan = one_block_a_row(problem, {&problem.logits, &problem.dlogits});
  Geometry& geometry = plan.geometry;
  geometry.warps = smaller(geometry.warps, loss::backward_warps);
  geometry.segments =
      static_cast<int>(divide_up<int64_t>(problem.extent.width, loss::backward_columns(geometry)));
  return plan;
}

// The order of the sums depends on the classes and the card, and not on the layout.
Plan plan_for(const LossBoth& problem, const Gpu& gpu) {
  // Three blocks of up to 10 warps share an SM, so two load or store while one waits.
  constexpr int usual_warps = 10, most_warps = 16;
  const Extent& extent = problem.extent;
  const auto warps =
      divide_up<int64_t>(extent.width, int64_t{loss::held_stretches} * loss::stretch);
  int blocks = 1;
  while (blocks < gpu.largest_cluster && warps > int64_t{blocks} * usual_warps) blocks *= 2;
  constexpr DType dtype = DType::bfloat16;
  const bool plain = !problem.capped && problem.smoothing == 0 && problem.outer > 1e-30F &&
                     problem.outer < 1e30F && problem.logits.dtype == dtype &&
                     problem.dlogits.dtype == dtype;
  if (!plain || extent.width % vector_width != 0 || warps > int64_t{blocks} * most_warps)
    return {.choice = {.streamed = true}};
  const Access access = access_for(extent, dtype, {&problem.logits, &problem.dlogits}, {});
  return {.geometry = {.warps = static_cast<int>(divide_up<int64_t>(warps, blocks)),
                       .segments = blocks,
                       .row_blocks = extent.rows,
                       .clustered = blocks > 1,
                       .rows_ahead = rows_ahead(extent, size_of(dtype), gpu)},
          .choice = {.ragged = access != Access::uniform}};
}

Plan plan_for(const LossTotal& /*problem*/, const Gpu& /*gpu*/) {
  return {.geometry = {.warps = loss::total_threads / warp_lanes}};
}

}  // namespace fusenorm::cuda
