// Where a call runs, how it fails, and what this build can do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace fusenorm {

enum class Device : std::uint8_t { cpu, cuda };

struct Context {
  Device device = Device::cpu;
  int device_index = -1;      // CUDA: the GPU that holds the views, or -1 for the current one
  void* stream = nullptr;     // CUDA: a cudaStream_t
  int threads = 0;            // CPU: the most threads to use, or 0 for OpenMP's default
  void* workspace = nullptr;  // memory on the device, aligned to 16 bytes: see workspace_bytes
  std::size_t workspace_bytes = 0;
};

// A bad argument throws std::invalid_argument before anything is written or launched.
// This kind says that the views, taken together, need more than three leading strides.
class TooManyStrides : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// The device cannot run the call: there is no driver, no kernel for it, or a launch failed.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The workspace that a backward pass over `rows` rows needs for `sums` gradients that are summed
// over the rows (dweight and dbias count one each). It is bounded whatever the number of rows.
std::size_t workspace_bytes(Device device, std::int64_t rows, std::int64_t width, int sums);

std::string_view version();

// "avx512", "avx2" or "baseline": the best that this processor has, unless the environment
// variable FUSENORM_CPU_ISA names a lesser one.
std::string_view cpu_instruction_set();

// The GPU architectures compiled in, as CMake names them ("80-real 90"); empty without CUDA.
std::string_view cuda_architectures();

// Whether this build has kernels that run on that GPU. The first call starts CUDA.
bool cuda_can_run(int device_index);

}  // namespace fusenorm
