#include "ops/decode_attention/plan.hpp"

#include <algorithm>
#include <bit>

#include "cuda/splitting.hpp"

namespace fusenorm::cuda {
namespace {

// With fewer teams, clusters would leave most of the card idle on a long cache.
constexpr int64_t fewest_clusters = 3;

// The tensor cores round q, the keys and the values to the result's dtype, as autocast does.
int tensor_core_width(const DecodeAttention& problem) {
  if (problem.out.dtype == DType::float32) return 0;
  if (problem.bias != nullptr)  // one kernel takes it, so that the others need not test for it
    return problem.cache_dtype == problem.out.dtype && problem.width <= 64 ? 64 : 0;
  if (problem.cache_dtype == DType::float32) return problem.width <= 128 ? 128 : 0;
  if (problem.cache_dtype != problem.out.dtype) return 0;
  return std::max(64, static_cast<int>(std::bit_ceil(static_cast<unsigned>(problem.width))));
}

}  // namespace

std::size_t decode::workspace_bytes(int64_t key_heads, int64_t group, int64_t width) {
  const int blocks =
      blocks_for_each(key_heads * teams_of_group(static_cast<int>(group)), most_blocks);
  if (blocks == 1) return 0;
  return key_heads * group * blocks * partial_quads(static_cast<int>(width)) * 4 * sizeof(float);
}

decode::Plan plan_for(const DecodeAttention& problem, const Gpu& gpu) {
  decode::Plan plan{.teams = problem.extent.rows * decode::teams_of_group(problem.group),
                    .width = tensor_core_width(problem)};
  plan.blocks = blocks_for_each(plan.teams, decode::most_blocks);
  // In a large batch, more and smaller blocks hide each other's first and last steps.
  plan.warps = plan.teams > nominal_multiprocessors ? 4 : decode::most_warps(plan.width);
  if (plan.blocks > 1 && gpu.largest_cluster == largest_cluster && plan.teams >= fewest_clusters) {
    plan.blocks = std::min(plan.blocks, largest_cluster);
    plan.clustered = true;
  }
  return plan;
}

}  // namespace fusenorm::cuda
