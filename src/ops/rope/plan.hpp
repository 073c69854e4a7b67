// Which CUDA kernels of qk_norm_rope are built, and which serves a call.
#pragma once

#include "cuda/plan.hpp"
#include "ops/rope/problem.hpp"

namespace fusenorm::cuda {
namespace rope {

inline constexpr int longest_run = 4;  // of one token's heads

enum Option : uint8_t {
  with_norm = 1,  // a forward kernel looks for itself
  // See usual.cu.
  heads_of_64 = 2,
  heads_of_128 = 4,
  wide_tables = 8,  // float32
};

constexpr int usual_width(Choice choice) {
  return choice.has(heads_of_64) ? 64 : choice.has(heads_of_128) ? 128 : 0;
}

FUSENORM_INLINE constexpr int most_threads(bool uniform) {
  return most_forward_threads(!uniform, false);
}

constexpr bool forward_is_built(Choice choice) { return is_general(choice); }

constexpr bool backward_is_built(Choice choice) {
  return is_general(choice, with_norm) && (choice.has(with_norm) || !choice.streamed);
}

constexpr bool usual_backward_is_built(Choice choice) {
  return choice.is_typed() && choice.element_size() == 2 &&
         choice.has(heads_of_64) != choice.has(heads_of_128) &&
         is_general(choice, with_norm | heads_of_64 | heads_of_128 | wide_tables);
}

constexpr bool usual_forward_is_built(Choice choice) {
  return usual_backward_is_built(choice) && !choice.has(with_norm);
}

// In a kernel that sums nothing.
unsigned blocks_of(const RopeSide& side, const Plan& plan);

void launch_usual(const RopeForward& problem, const Plan& plan, const DeviceScope& device);
void launch_usual(const RopeBackward& problem, const Plan& plan, const DeviceScope& device);

}  // namespace rope

Plan plan_for(const RopeForward& problem, const Gpu& gpu);
Plan plan_for(const RopeBackward& problem, const Gpu& gpu);

void launch_planned(const RopeForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const RopeBackward& problem, const Plan& plan, const DeviceScope& device);

}  // namespace fusenorm::cuda
