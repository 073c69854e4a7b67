// The wall time of an RMSNorm in bfloat16 on the GPU, through the C++ and the C interface.
// scripts/interfaces.py times the same calls from Python.
#include <cuda_runtime_api.h>
#include <fusenorm/fusenorm.h>

#include <chrono>
#include <cstdio>
#include <fusenorm/fusenorm.hpp>

namespace {

template <class Call>
double microseconds(Call call) {
  constexpr int calls = 2000;
  call();
  cudaDeviceSynchronize();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) call();
  cudaDeviceSynchronize();
  const std::chrono::duration<double, std::micro> all = std::chrono::steady_clock::now() - start;
  return all.count() / calls;
}

bool time(std::int64_t rows, std::int64_t width) {
  const auto bytes = static_cast<std::size_t>(2 * rows * width);
  void *x = nullptr, *y = nullptr;
  if (cudaMalloc(&x, bytes) != cudaSuccess || cudaMalloc(&y, bytes) != cudaSuccess) return false;
  cudaMemset(x, 0x3F, bytes);  // x's first row is the weight too

  using fusenorm::dense;
  constexpr auto half = fusenorm::DType::bfloat16;
  const double from_cpp = microseconds([&] {
    fusenorm::norm_forward({.x = dense(x, half, {rows, width}), .weight = dense(x, half, {width})},
                           {.y = {dense(y, half, {rows, width})}},
                           {.device = fusenorm::Device::cuda});
  });

  fusenorm_norm_inputs inputs;
  fusenorm_norm_outputs outputs;
  fusenorm_context context;
  fusenorm_norm_inputs_init(&inputs, sizeof inputs);
  fusenorm_norm_outputs_init(&outputs, sizeof outputs);
  fusenorm_context_init(&context, sizeof context);
  inputs.x = {x, FUSENORM_BFLOAT16, 2, {rows, width}, {width, 1}};
  inputs.weight = {x, FUSENORM_BFLOAT16, 1, {width}, {1}};
  outputs.y.plain = {y, FUSENORM_BFLOAT16, 2, {rows, width}, {width, 1}};
  context.device = FUSENORM_CUDA;
  bool ran = true;
  const double from_c = microseconds(
      [&] { ran &= fusenorm_norm_forward(&inputs, &outputs, &context, nullptr) == FUSENORM_OK; });

  std::printf("%ldx%ld: C++ %.1f, C %.1f microseconds\n", rows, width, from_cpp, from_c);
  cudaFree(x);
  cudaFree(y);
  return ran;
}

}  // namespace

int main() {
  if (!fusenorm::cuda_can_run(0)) {
    std::puts("This needs a GPU.");
    return 1;
  }
  return time(3, 1000) && time(12345, 5000) ? 0 : 1;
}
