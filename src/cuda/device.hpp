// The CUDA runtime, behind an interface that the tests' emulator also implements.
#pragma once

#include <fusenorm/context.hpp>
#include <memory>

#include "core/portable.hpp"

namespace fusenorm::cuda {

inline constexpr int largest_cluster = 8;  // that the kernels are written for

struct alignas(8) Gpu {
  int multiprocessors = 0;
  // Clusters and dependent launch. This describes the code that the GPU runs: older PTX on a newer
  // card has neither.
  bool hopper = false;
  uint8_t largest_cluster = 1;  // of blocks that each fill an SM; a slice of a card has fewer
};

// Makes the context's GPU the current one while it lives. Throws if no kernel can run there.
class DeviceScope {
 public:
  explicit DeviceScope(const Context& context);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] void* stream() const { return stream_; }

 private:
  Gpu gpu_;
  void* stream_;
  std::shared_ptr<void> visit_;  // set if the thread had another context, or none
};

struct LaunchShape {
  unsigned grid_x = 1, grid_y = 1, grid_z = 1;
  unsigned block_x = 1, block_y = 1;
  bool clustered = false;  // the blocks along x form one cluster
};

}  // namespace fusenorm::cuda
