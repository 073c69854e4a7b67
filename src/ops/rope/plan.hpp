// Which CUDA kernels of qk_norm_rope are built, and which serves a call.
#pragma once

#include "cuda/plan.hpp"
#include "ops/rope/problem.hpp"

namespace fusenorm::cuda {
namespace rope {

enum Option : uint8_t {
  with_norm = 1,  // the forward kernel looks for itself
  // Heads this wide in 16 bits, rotated whole, with one weight for all.
  heads_of_64 = 2,
  heads_of_128 = 4,
};

constexpr int known_width(unsigned options) {
  return (options & heads_of_64) != 0 ? 64 : (options & heads_of_128) != 0 ? 128 : 0;
}

constexpr bool is_built(Choice choice, unsigned options) {
  if (!choice.is_typed() || choice.element_size() != 2) return is_general(choice, options);
  return is_general(choice, options | heads_of_64) || is_general(choice, options | heads_of_128);
}

FUSENORM_INLINE constexpr int most_threads(bool uniform) {
  return most_forward_threads(!uniform, false);
}

constexpr bool forward_is_built(Choice choice) { return is_built(choice, 0); }

constexpr bool backward_is_built(Choice choice) {
  return is_built(choice, with_norm) && (choice.has(with_norm) || !choice.streamed);
}

}  // namespace rope

Plan plan_for(const RopeForward& problem, const Gpu& gpu);
Plan plan_for(const RopeBackward& problem, const Gpu& gpu);

void launch_planned(const RopeForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const RopeBackward& problem, const Plan& plan, const DeviceScope& device);

}  // namespace fusenorm::cuda
