#include "core/backend.hpp"

#include "cuda/kernels.hpp"

namespace fusenorm {
namespace {

class CudaBackend final : public Backend {
 public:
  void run(AnyProblem problem, const Context& context) const override {
    const cuda::DeviceScope device(context);
    std::visit(
        [&](const auto* known) {
          cuda::launch_planned(*known, cuda::plan_for(*known, device.gpu()), device);
        },
        problem);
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
