#include "core/backend.hpp"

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

#ifdef FUSENORM_WITHOUT_CUDA
std::string_view cuda_architectures() { return ""; }

bool cuda_can_run(int /*device_index*/) { return false; }
#endif

}  // namespace fusenorm
