// Which CUDA kernels for 4-bit weights are built, and which serves a call.
#pragma once

#include "cuda/plan.hpp"
#include "ops/four_bit/problem.hpp"

namespace fusenorm::cuda {
namespace four_bit {

inline constexpr int threads = 256;
inline constexpr int stores = 4;  // of 16 bytes, by each thread

enum Option : uint8_t { nested = 1 };

FUSENORM_INLINE constexpr int elements_per_block(int element_size) {
  return threads * stores * 16 / element_size;
}

constexpr bool is_built(Choice choice) { return is_general(choice, nested) && choice.is_typed(); }

}  // namespace four_bit

Plan plan_for(const DequantizeFourBit& problem, const Gpu& gpu);

void launch_planned(const DequantizeFourBit& problem, const Plan& plan, const DeviceScope& device);

}  // namespace fusenorm::cuda
