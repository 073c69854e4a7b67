// Runs a CUDA launch on the CPU: one cluster at a time, each of its threads a fiber.
//
// A fiber runs until it must wait at a shuffle or a barrier. A warp runs as far ahead of the others
// as it can, so a missing barrier shows as a wrong result. Shared memory starts as junk.
#pragma once

#include <cstddef>
#include <functional>

#include "cuda/device.hpp"

namespace fusenorm::emulator {

struct Place {
  unsigned thread_x, thread_y, threads_x, block_x, block_yz;
};

void run_grid(const cuda::LaunchShape& shape, const std::function<void()>& kernel);

// For the running fiber.
const Place& place();
unsigned lane();
float exchange(float value, unsigned source_lane);
void sync_block();
void sync_cluster();
void* shared_memory(const void* key, std::size_t bytes);
void* in_block(void* local, unsigned rank);

// What the emulated GPU claims to be. Tests change it to reach other cards' plans.
cuda::Gpu& gpu();

}  // namespace fusenorm::emulator
