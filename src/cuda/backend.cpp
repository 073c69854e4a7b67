#include "core/backend.hpp"

#include "cuda/kernels.hpp"

namespace fusenorm {
namespace {

template <class Problem>
void plan_and_launch(const Problem& problem, const Context& context) {
  const cuda::DeviceScope device(context);
  cuda::launch_planned(problem, cuda::plan_for(problem, device.gpu()), device);
}

class CudaBackend final : public Backend {
 public:
  void run(const NormForward& problem, const Context& context) const override {
    plan_and_launch(problem, context);
  }
  void run(const NormBackward& problem, const Context& context) const override {
    plan_and_launch(problem, context);
  }
  void run(const ActivationForward& problem, const Context& context) const override {
    plan_and_launch(problem, context);
  }
  void run(const ActivationBackward& problem, const Context& context) const override {
    plan_and_launch(problem, context);
  }
  void run(const Dequantize& problem, const Context& context) const override {
    plan_and_launch(problem, context);
  }
  void run(const TileCast& problem, const Context& context) const override {
    plan_and_launch(problem, context);
  }
  void finish(const ColumnSums& sums, int64_t width, const Context& context) const override {
    cuda::launch_column_sums(sums, width, cuda::DeviceScope(context));
  }
  [[nodiscard]] int64_t partial_rows(int64_t rows, int64_t width) const override {
    return cuda::summing_geometry(rows, width).row_blocks;
  }
};

}  // namespace

const Backend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace fusenorm
