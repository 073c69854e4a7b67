// Which CUDA kernels of the modulated norms are built, and which serves a call.
#pragma once

#include "ops/modulation/problem.hpp"
#include "ops/norm/plan.hpp"

namespace fusenorm::cuda {
namespace modulation {

// With four vectors a thread, a float32 modulation would not fit the registers. Only a lean
// kernel has them.
inline constexpr int most_vectors = 3;
inline constexpr int lean_threads = 7 * small_block;  // at 72 registers

constexpr bool forward_is_built(Choice choice) {
  if (choice.has(norm::lean))
    return norm::lean_is_built(choice) && choice.form == Form::layer && !choice.ragged &&
           !choice.has(norm::one_warp);
  constexpr unsigned options = norm::with_residual | norm::with_fp8;
  return norm::forward_is_built(choice) && choice.form == Form::any &&
         choice.vectors <= most_vectors && (choice.options & ~options) == 0;
}

enum Option : uint8_t {
  with_norm = 1,
  alone = 2,
  gated = 4,  // of a usual call; the others look for themselves
};

constexpr bool backward_is_built(Choice choice) {
  if (choice.streamed && !choice.ragged) return false;  // it would spill
  if (choice.form != Form::layer) return is_general(choice, with_norm) || is_general(choice, alone);
  choice.form = Form::any;
  return is_general(choice, with_norm | gated) && choice.has(with_norm) && choice.is_typed() &&
         choice.element_size() == 2;
}

// The blocks that share a sample. They set the order of its sums, so they depend on the shape
// alone.
int64_t parts(int64_t samples, int64_t rows_each, int64_t width);

}  // namespace modulation

Plan plan_for(const ModulatedForward& problem, const Gpu& gpu);
Plan plan_for(const ModulatedBackward& problem, const Gpu& gpu);

void launch_planned(const ModulatedForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const ModulatedBackward& problem, const Plan& plan, const DeviceScope& device);

}  // namespace fusenorm::cuda
