// The logits' gradient, by softmax.hpp's `Slopes`, in the threads of walk.cuh.
//
// Each logit is read before its gradient is written, so the gradient may take the logits' place.
#include "ops/loss/walk.cuh"

namespace fusenorm::cuda {
namespace loss {
namespace {

template <class Variant, bool kCapped>
FUSENORM_KERNEL(Variant::most_threads)
void backward_kernel(FUSENORM_PARAMETER LossBackward problem) {
  let_next_kernel_start();
  const int64_t row = block_yz();
  wait_for_previous_kernel();
  if (row >= problem.extent.rows) return;
  const int64_t given = problem.label(row);
  const Slopes slopes =
      slopes_of(problem, upstream_of(problem, row, given), problem.statistics[row]);
  const int label = problem.selects(given) && !slopes.idle ? static_cast<int>(given) : -1;
  float at_label = 0;
  if (label >= 0)
    at_label = slopes.of_label<Math, kCapped>(problem, logit_at<Variant>(problem, row, label));
  sync_block();  // every thread has read the label's logit

  for_each_stretch(problem, [&](int start) {
    const Tile tile = tile_at(problem, row, start);
    const TileAccess<Variant> access{problem.extent, tile};
    Floats values{};
    if (!slopes.idle) {
      values = access.load(problem.logits);
      values.update([&](float logit) { return slopes.of_class<Math, kCapped>(problem, logit); });
    }
    if (label >= start && label < start + stretch) {
      values.fill([&](int j, int i) {
        return column_of(tile, j, i) == label ? at_label : values.at[j][i];
      });
    }
    access.store(problem.dlogits, values);
  });
}

}  // namespace
}  // namespace loss

void launch_planned(const LossBackward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<loss::is_built>(plan, [&]<class Chosen>(Chosen) {
    launch(loss::backward_kernel<typename Chosen::Variant, Chosen::has(loss::capped)>, plan.shape(),
           device, problem);
  });
}

}  // namespace fusenorm::cuda
