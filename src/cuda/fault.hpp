// Why a GPU cannot be used.
#pragma once

#include <string>

namespace fusenorm::cuda {

// The cause, and its cure where one is known; empty if this build's kernels run on that GPU.
std::string fault_of(int device_index);

// Both versions are in CUDA's form, such as 12080. A driver's is 0 if there is none.
inline std::string driver_fault(int driver, int runtime) {
  const auto text = [](int version) {
    return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  };
  if (driver == 0) return "no NVIDIA driver is installed";
  return "the NVIDIA driver is for CUDA " + text(driver) + ", but fusenorm was built with CUDA " +
         text(runtime) + ": update the driver, or build fusenorm with an nvcc no newer than " +
         text(driver);
}

}  // namespace fusenorm::cuda
