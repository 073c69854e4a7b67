// Which CUDA kernels of the FP8 casts are built, and which serves a call.
#pragma once

#include "cuda/plan.hpp"
#include "ops/cast/problem.hpp"

namespace fusenorm::cuda {
namespace casts {

inline constexpr int tile_threads = 256;  // 8 by 8 elements each

enum Option : uint8_t { from_e5m2 = 1, from_int8 = 2, from_fp4 = 3 };

constexpr bool quantize_is_built(Choice choice) {
  if (choice.is_typed() && (choice.vectors == 3 || choice.vectors == 4))
    choice.vectors = general_vectors;
  return is_general(choice);
}

constexpr bool dequantize_is_built(Choice choice) {
  return is_general(choice, from_fp4) && !choice.is_typed() && !choice.streamed;
}

constexpr bool tile_cast_is_built(Choice choice) {
  return choice == Choice{.element = choice.element, .vectors = 1, .ragged = !choice.is_typed()};
}

}  // namespace casts

Plan plan_for(const Quantize& problem, const Gpu& gpu);
Plan plan_for(const Dequantize& problem, const Gpu& gpu);
Plan plan_for(const TileCast& problem, const Gpu& gpu);

void launch_planned(const Quantize& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const Dequantize& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const TileCast& problem, const Plan& plan, const DeviceScope& device);

}  // namespace fusenorm::cuda
