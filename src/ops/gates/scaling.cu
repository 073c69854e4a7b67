// A factor for each head of each token. Eight lanes share a head.
#include "cuda/packet.cuh"
#include "ops/gates/plan.hpp"
#include "ops/recurrence/fragments.cuh"

namespace fusenorm::cuda {
namespace {

constexpr int threads = ScalingPlan::threads, lanes = ScalingPlan::lanes;

template <class Type, int kWidth>
FUSENORM_KERNEL(threads)
void scale_heads_kernel(FUSENORM_PARAMETER HeadScaling call) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const unsigned row = block_x() * (threads / lanes) + thread_x() / lanes;
  const int lane = thread_x() % lanes;
  const int width = row < call.extent.rows ? static_cast<int>(call.extent.width) : 0;
  float dot = 0;
  for (int first = lane * kWidth; first < width; first += lanes * kWidth) {
    const auto place = [&](const Array& array) {
      return call.at(array, row) + first * array.strides[3];
    };
    Packet<Type, kWidth> x, other, y;
    x.load(place(call.x), 0);
    if (call.other) other.load(place(call.other), 0);
    const float factor = call.factors.read(call.at(call.factors, row));
    float results[kWidth + 1] = {};
    FUSENORM_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      dot += x.at(i) * other.at(i);
      results[i] = x.at(i) * factor + (call.dots ? 0.0F : other.at(i));
    }
    FUSENORM_UNROLL
    for (int i = 0; i < kWidth; i += 2) y.set_pair(i, results[i], results[i + 1]);
    y.store(place(call.y), 0);
  }
  if (!call.dots) return;
  dot = sum_of_lanes<lanes>(dot);
  if (lane == 0 && width != 0) call.dots.write(call.at(call.dots, row), dot);
}

template <class Type>
auto kernel_for(const ScalingPlan& plan) {
  constexpr int vector = 16 / sizeof(typename Type::Storage);
  return plan.in_vectors ? scale_heads_kernel<Type, vector> : scale_heads_kernel<Type, 1>;
}

}  // namespace

void launch_planned(const HeadScaling& problem, const ScalingPlan& plan,
                    const DeviceScope& device) {
  const DType dtype = problem.x.dtype;
  const auto kernel = dtype == DType::float32    ? kernel_for<Float32>(plan)
                      : dtype == DType::bfloat16 ? kernel_for<BFloat16>(plan)
                                                 : kernel_for<Float16>(plan);
  launch(kernel, LaunchShape{.grid_x = plan.blocks, .block_x = threads}, device, problem);
}

}  // namespace fusenorm::cuda
