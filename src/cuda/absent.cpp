// Stands in for the CUDA back end in a build without nvcc.
#include "core/backend.hpp"

namespace fusenorm {

const Backend& cuda_backend() {
  throw DeviceError("fusenorm was built without CUDA: build it again with nvcc on PATH");
}

std::string_view cuda_architectures() { return ""; }

bool cuda_can_run(int /*device_index*/) { return false; }

}  // namespace fusenorm
