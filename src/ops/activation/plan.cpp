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

int64_t one_wave(const Geometry& geometry, const ActivationForward& problem, const Gpu& gpu) {
  if (problem.extent.rows >= short_limit)
    throw std::invalid_argument("counts: expected under 2^31 rows in all");
  const int each = activation::options_threads / (geometry.lanes * geometry.warps * geometry.teams);
  return std::clamp<int64_t>(gpu.multiprocessors * each / geometry.segments, 1,
                             divide_up<int64_t>(problem.extent.rows, geometry.teams));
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
  if (problem.has_options && plan.choice.streamed)
    plan.geometry.warps = activation::streaming_threads / warp_lanes;
  if (problem.counts != nullptr) {
    plan.geometry.row_blocks = one_wave(plan.geometry, problem, gpu);
    plan.geometry.rows_ahead = plan.geometry.teams;
  } else if (problem.has_options) {
    plan.geometry.rows_ahead = rows_ahead(problem.extent, 2 * size_of(dtype), gpu);
  }
  plan.choice.set(activation::gated, static_cast<bool>(problem.up));
  plan.choice.set(activation::with_fp8, static_cast<bool>(problem.sink.fp8));
  return plan;
}

Plan plan_for(const ActivationBackward& problem, const Gpu& gpu) {
  const Extent& extent = problem.extent;
  const Access access =
      access_of(problem, problem.dgate, problem.dup, {&problem.dy, &problem.y}, {&problem.bias});
  Plan plan{.choice = choose(access, problem.gate.dtype)};
  plan.choice.set(activation::gated, static_cast<bool>(problem.up));
  plan.choice.set(activation::scaled, static_cast<bool>(problem.row_scale));
  plan.choice.set(activation::with_result, problem.y && !problem.row_scale);
  if (problem.row_scale) {
    // A warp takes so long over a wide row that L2 would drop the later one.
    const unsigned ahead =
        extent.width > 2048 ? 0 : rows_ahead(extent, 6 * size_of(problem.gate.dtype), gpu);
    constexpr int teams = small_block / warp_lanes;
    plan.geometry = {
        .teams = teams, .row_blocks = divide_up<int64_t>(extent.rows, teams), .rows_ahead = ahead};
  } else if (problem.sums.bias.total) {
    plan.geometry = summing_geometry(extent.rows, extent.width);
  } else {
    plan.geometry = cover(extent.width, general_vectors, small_block / warp_lanes, small_block);
    plan.geometry.row_blocks = divide_up<int64_t>(extent.rows, plan.geometry.teams);
  }
  return plan;
}

}  // namespace fusenorm::cuda
