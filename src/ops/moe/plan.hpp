// Which CUDA kernels of a mixture of experts are built, and which serves a call.
#pragma once

#include "cuda/plan.hpp"
#include "ops/moe/problem.hpp"

namespace fusenorm::cuda {
namespace moe {

inline constexpr int most_route_warps = 32;

// A scatter's first blocks each search this many rows for those that no slot has.
inline constexpr int searched_rows = 4096;

FUSENORM_INLINE unsigned searching_blocks(const MoeScatter& problem) {
  return divide_up<unsigned>(static_cast<unsigned>(problem.extent.rows), searched_rows);
}

enum Option : uint8_t { with_fp8 = 1, with_dweights = 2 };

// Only a reduction over the row makes a scatter stream.
constexpr bool scatter_is_built(Choice choice) {
  return (is_general(choice, with_fp8) || is_general(choice, with_dweights)) &&
         (choice.options != 0 || !choice.streamed);
}

constexpr bool rows_are_built(Choice choice) { return is_general(choice) && !choice.streamed; }

}  // namespace moe

Plan plan_for(const MoeRoute& problem, const Gpu& gpu);
Plan plan_for(const MoeScatter& problem, const Gpu& gpu);
Plan plan_for(const MoeCombine& problem, const Gpu& gpu);
Plan plan_for(const MoeBias& problem, const Gpu& gpu);

void launch_planned(const MoeRoute& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const MoeScatter& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const MoeCombine& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const MoeBias& problem, const Plan& plan, const DeviceScope& device);

}  // namespace fusenorm::cuda
