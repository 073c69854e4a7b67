#include "ops/rope/plan.hpp"

#include "cuda/classify.hpp"

namespace fusenorm::cuda {
namespace {

// Even a uniform kernel finds the rows of cos, sin and the weight in 64 bits, so only their
// alignment counts.
Stream alignment_of(Stream table, int64_t position_stride = 0) {
  table.row_stride =
      (position_stride | table.row_stride | table.middle_carry | table.outer_carry) & 15;
  table.middle_carry = table.outer_carry = 0;
  return table;
}

Access access_of(const RopeProblem& problem) {
  Access access = problem.rotary_width % vector_width == 0 ? Access::uniform : Access::ragged;
  const bool partners_in_warp =
      problem.rotary_width % (int64_t{2} * vector_width) == 0 &&
      problem.extent.width <= warp_lanes * general_vectors * int64_t{vector_width};
  if (!problem.interleaved && !partners_in_warp) access = at_most_mixed(access);
  // A uniform kernel has no registers to spare for a position.
  if (problem.sides[0].positions.table_rows != 0) access = at_most_mixed(access);
  for (const RopeSide& side : problem.sides) {
    const Stream weight = alignment_of(side.weight);
    const Stream cos = alignment_of(side.cos, side.positions.cos_stride);
    const Stream sin = alignment_of(side.sin, side.positions.sin_stride);
    access =
        std::max(access, access_for(side.extent, side.terms.x.dtype,
                                    {&side.terms.x, &side.dy, &side.out}, {&weight, &cos, &sin}));
  }
  return access;
}

void specialise(Choice& choice, const RopeProblem& problem) {
  const auto& [q, k] = problem.sides;
  const int64_t width = problem.extent.width;
  if (!choice.is_typed() || choice.element_size() != 2 || q.weight_per_head || k.weight_per_head ||
      problem.rotary_width != width || q.extent.width != k.extent.width ||
      q.cos.dtype != q.sin.dtype)
    return;
  choice.set(rope::heads_of_64, width == 64);
  choice.set(rope::heads_of_128, width == 128);
  choice.set(rope::wide_tables, rope::usual_width(choice) != 0 && q.cos.dtype == DType::float32);
}

// A block for each few heads of q, and then of k.
Plan plan_heads(const RopeProblem& problem, bool reduces, const Gpu& gpu) {
  const DType dtype = problem.sides[0].terms.x.dtype;
  const Access access = access_of(problem);
  // Planned as ragged, the general kernels get the smaller blocks that they are built for.
  Plan plan = plan_forward(problem.extent, access == Access::uniform ? access : Access::ragged,
                           dtype, {.rounding = dtype}, reduces, {}, gpu);
  plan.choice.ragged = access == Access::ragged;
  specialise(plan.choice, problem);
  // A batch that cannot fill the card is bound by latency, and wants more threads.
  const int64_t threads = problem.extent.rows * plan.geometry.lanes;
  if (rope::usual_width(plan.choice) != 0 &&
      threads > int64_t{gpu.multiprocessors} * backward_threads)
    plan.geometry.run = rope::longest_run;
  const auto& [q, k] = problem.sides;
  plan.geometry.row_blocks =
      std::max<int64_t>(int64_t{rope::blocks_of(q, plan)} + rope::blocks_of(k, plan), 1);
  return plan;
}

}  // namespace

unsigned rope::blocks_of(const RopeSide& side, const Plan& plan) {
  int64_t teams = side.extent.rows;
  if (teams != 0) teams = teams / side.heads * divide_up<int64_t>(side.heads, plan.geometry.run);
  return static_cast<unsigned>(divide_up<int64_t>(teams, plan.geometry.teams));
}

Plan plan_for(const RopeForward& problem, const Gpu& gpu) {
  Plan plan = plan_heads(problem, problem.normalised, gpu);
  plan.geometry.rows_ahead =
      rows_ahead(problem.extent, size_of(problem.sides[0].terms.x.dtype), gpu);
  return plan;
}

Plan plan_for(const RopeBackward& problem, const Gpu& gpu) {
  if (!problem.normalised) return plan_heads(problem, false, gpu);
  Plan plan = plan_summing(problem.extent, access_of(problem), problem.sides[0].terms.x.dtype, gpu,
                           problem.sums.totals);
  plan.choice.options = rope::with_norm;
  specialise(plan.choice, problem);
  return plan;
}

}  // namespace fusenorm::cuda
