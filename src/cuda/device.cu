#include <array>
#include <atomic>
#include <string>

#include "cuda/hardware.cuh"

namespace fusenorm {
namespace cuda {
namespace {

// Never launched: its attributes tell which of the compiled architectures a GPU runs.
__global__ void probe_kernel() {}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so it must not surface again in the caller's next check
  throw DeviceError(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

Gpu describe_current(int index) {
  static std::array<std::atomic<Gpu>, 64> known;
  const bool remembered = index < static_cast<int>(known.size());
  Gpu gpu = remembered ? known[index].load(std::memory_order_relaxed) : Gpu{};
  if (gpu.multiprocessors != 0) return gpu;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, probe_kernel), "load kernels for this GPU");
  check(cudaDeviceGetAttribute(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount, index),
        "describe the GPU");
  gpu.hopper = attributes.ptxVersion >= 90;
  if (remembered) known[index].store(gpu, std::memory_order_relaxed);
  return gpu;
}

}  // namespace

DeviceScope::DeviceScope(const Context& context) : stream_(context.stream) {
  int current = 0;
  check(cudaGetDevice(&current), "find a GPU");
  const int wanted = context.device_index < 0 ? current : context.device_index;
  if (wanted != current) {
    check(cudaSetDevice(wanted), "select the GPU");
    previous_device_ = current;
  }
  try {
    gpu_ = describe_current(wanted);
  } catch (const DeviceError&) {
    restore();
    throw;
  }
}

DeviceScope::~DeviceScope() { restore(); }

void DeviceScope::restore() const {
  if (previous_device_ >= 0) cudaSetDevice(previous_device_);
}

void launch_erased(const void* kernel, const LaunchShape& shape, const DeviceScope& device,
                   void** arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {shape.grid_x, 1, 1};

  cudaLaunchConfig_t config{};
  config.gridDim = {shape.grid_x, shape.grid_y, shape.grid_z};
  config.blockDim = {shape.block_x, shape.block_y, 1};
  config.stream = static_cast<cudaStream_t>(device.stream());
  config.attrs = attributes.data();
  if (device.gpu().hopper) config.numAttrs = shape.clustered ? 2 : 1;
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace cuda

std::string_view cuda_architectures() { return FUSENORM_CUDA_ARCHITECTURES; }

bool cuda_can_run(int device_index) {
  try {
    const cuda::DeviceScope scope({.device = Device::cuda, .device_index = device_index});
    return true;
  } catch (const DeviceError&) {
    return false;
  }
}

}  // namespace fusenorm
