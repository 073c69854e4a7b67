// The blocks of the gates' kernels.
#pragma once

#include "cuda/plan.hpp"
#include "ops/gates/problem.hpp"

namespace fusenorm::cuda {

struct StepPlan {
  static constexpr int warps = 8, threads = warps * warp_lanes;
  static constexpr int columns = warp_lanes;  // of the values, that a recurrence's block takes

  unsigned blocks, blocks_across = 1;
};

struct ScalingPlan {
  static constexpr int threads = 256, lanes = 8;  // of a block, and of a head

  unsigned blocks;
  bool in_vectors;  // otherwise a thread moves one element at a time
};

ScalingPlan plan_for(const HeadScaling& problem, const Gpu& gpu);
StepPlan plan_for(const ConvStep& problem, const Gpu& gpu);
StepPlan plan_for(const RecurrenceStep& problem, const Gpu& gpu);

void launch_planned(const HeadScaling& problem, const ScalingPlan& plan, const DeviceScope& device);
void launch_planned(const ConvStep& problem, const StepPlan& plan, const DeviceScope& device);
void launch_planned(const RecurrenceStep& problem, const StepPlan& plan, const DeviceScope& device);

}  // namespace fusenorm::cuda
