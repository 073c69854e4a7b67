// Which CUDA kernels of gated_rms_norm are built, and which serves a call.
#pragma once

#include "cuda/plan.hpp"
#include "ops/gated_norm/problem.hpp"

namespace fusenorm::cuda {
namespace gated_norm {

enum Option : uint8_t { with_fp8 = 1 };

constexpr bool forward_is_built(Choice choice) { return is_general(choice, with_fp8); }
constexpr bool backward_is_built(Choice choice) { return is_general(choice); }

}  // namespace gated_norm

Plan plan_for(const GatedNormForward& problem, const Gpu& gpu);
Plan plan_for(const GatedNormBackward& problem, const Gpu& gpu);

void launch_planned(const GatedNormForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const GatedNormBackward& problem, const Plan& plan, const DeviceScope& device);

}  // namespace fusenorm::cuda
