// Which CUDA kernels of the activations are built, and which serves a call.
#pragma once

#include "cuda/plan.hpp"
#include "ops/activation/problem.hpp"

namespace fusenorm::cuda {
namespace activation {

enum Option : uint8_t { gated = 1, with_fp8 = 2, with_result = 4, scaled = 8 };

// Only a scale for the whole row makes an activation stream.
constexpr bool forward_is_built(Choice choice) {
  return is_general(choice, gated | with_fp8) && (choice.has(with_fp8) || !choice.streamed);
}

constexpr bool backward_is_built(Choice choice) {
  const unsigned options = choice.has(scaled) ? gated | scaled : gated | with_result;
  return is_general(choice, choice.has(gated) ? options : 0) && !choice.streamed;
}

// With the rarer options, a block has room for 128 registers a thread.
inline constexpr int options_threads = forward_threads / 2;
inline constexpr int streaming_threads = options_threads / 2;

constexpr bool options_forward_is_built(Choice choice) {
  return choice.has(gated) && forward_is_built(choice);
}

constexpr bool options_backward_is_built(Choice choice) {
  return choice.options == gated && backward_is_built(choice);
}

}  // namespace activation

Plan plan_for(const ActivationForward& problem, const Gpu& gpu);
Plan plan_for(const ActivationBackward& problem, const Gpu& gpu);

void launch_planned(const ActivationForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const ActivationBackward& problem, const Plan& plan, const DeviceScope& device);
void launch_with_options(const ActivationForward& problem, const Plan& plan,
                         const DeviceScope& device);
void launch_with_options(const ActivationBackward& problem, const Plan& plan,
                         const DeviceScope& device);

}  // namespace fusenorm::cuda
