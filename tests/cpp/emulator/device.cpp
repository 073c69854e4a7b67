// The emulator's side of cuda/device.hpp. Its device memory is host memory.
#include "cuda/fault.hpp"
#include "fibers.hpp"

namespace fusenorm {

cuda::Gpu& emulator::gpu() {
  // Few multiprocessors, so that small tests reach the plans for large batches.
  static cuda::Gpu gpu{.multiprocessors = 1, .hopper = true, .largest_cluster = 8};
  return gpu;
}

cuda::DeviceScope::DeviceScope(const Context& context)
    : gpu_(emulator::gpu()), stream_(context.stream) {}

std::string_view cuda_architectures() { return "emulated"; }

std::string cuda::fault_of(int /*device_index*/) { return ""; }

}  // namespace fusenorm
