// Which CUDA kernels of the losses are built, and which serves a call.
#pragma once

#include "cuda/plan.hpp"
#include "ops/loss/problem.hpp"

namespace fusenorm::cuda {
namespace loss {

inline constexpr int vectors = 4;     // that a thread loads at once
inline constexpr int most_warps = 8;  // four blocks share an SM, so three load while one reduces
inline constexpr int stretch = vectors * vector_width * warp_lanes;  // of a warp, at each step
inline constexpr int held_stretches = 2;                             // by a warp of both.cu
inline constexpr int backward_warps = 4;
inline constexpr int total_threads = 256;

// Those of one block: two stretches for each warp.
constexpr int backward_columns(const Geometry& geometry) { return geometry.warps * 2 * stretch; }

enum Option : uint8_t { capped = 1 };

constexpr bool is_built(Choice choice) {
  return choice.vectors == vectors && choice.form == Form::any && !choice.streamed &&
         choice.is_typed() != choice.ragged && (choice.options & ~unsigned{capped}) == 0;
}

}  // namespace loss

Plan plan_for(const LossForward& problem, const Gpu& gpu);
Plan plan_for(const LossBackward& problem, const Gpu& gpu);
// If it is `streamed`, the two kernels above serve the call.
Plan plan_for(const LossBoth& problem, const Gpu& gpu);
Plan plan_for(const LossTotal& problem, const Gpu& gpu);

void launch_planned(const LossForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const LossBackward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const LossBoth& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const LossTotal& problem, const Plan& plan, const DeviceScope& device);

}  // namespace fusenorm::cuda
