#include "core/backend.hpp"

#include "cuda/fault.hpp"

namespace fusenorm {

int64_t partial_rows(Device device, int64_t rows, int64_t width, int64_t totals) {
  return device == Device::cuda ? cuda::partial_rows(rows, width, totals)
                                : cpu::partial_rows(rows / totals);
}

std::size_t partial_bytes(Device device, int64_t rows, int64_t width, int64_t totals) {
  if (rows <= 0 || width <= 0) return 0;
  return partial_rows(device, rows, width, totals) * totals * partial_pitch(width) * sizeof(float);
}

std::size_t workspace_bytes(Device device, int64_t rows, int64_t width, int sums) {
  return sums <= 0 ? 0 : partial_bytes(device, rows, width, 1) * sums;
}

std::string_view version() { return FUSENORM_VERSION; }

bool cuda_can_run(int device_index) { return cuda::fault_of(device_index).empty(); }

#ifdef FUSENORM_WITHOUT_CUDA
std::string_view cuda_architectures() { return ""; }

std::string cuda::fault_of(int /*device_index*/) { return "fusenorm was built without CUDA"; }
#endif

}  // namespace fusenorm
