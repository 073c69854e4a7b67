// RMSNorm on the CPU, and on the GPU if there is one. The two agree bit for bit.
#include <cmath>
#include <cstdio>
#include <fusenorm/fusenorm.hpp>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

constexpr std::int64_t rows = 4, width = 1000;

void normalise_in_place(float* x, const fusenorm::Context& context) {
  const fusenorm::View view = fusenorm::dense(x, fusenorm::DType::float32, {rows, width});
  fusenorm::norm_forward({.kind = fusenorm::Norm::rms, .x = view}, {.y = {view}}, context);
}

}  // namespace

int main() {
  std::vector<float> x(rows * width);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = 3 * std::cos(static_cast<float>(i));

  std::vector<float> on_cpu = x;
  normalise_in_place(on_cpu.data(), {});
  std::printf("CPU: %g became %g\n", x[0], on_cpu[0]);

#ifdef WITH_CUDA
  if (fusenorm::cuda_can_run(0)) {
    const std::size_t bytes = x.size() * sizeof(float);
    void* memory = nullptr;
    if (cudaMalloc(&memory, bytes) != cudaSuccess) return 1;
    cudaMemcpy(memory, x.data(), bytes, cudaMemcpyHostToDevice);
    normalise_in_place(static_cast<float*>(memory), {.device = fusenorm::Device::cuda});
    cudaMemcpy(x.data(), memory, bytes, cudaMemcpyDeviceToHost);
    cudaFree(memory);
    std::printf("GPU: %s\n", x == on_cpu ? "the same bits" : "different bits");
    return x == on_cpu ? 0 : 1;
  }
#endif
  return 0;
}
