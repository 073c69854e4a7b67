// The logits' gradient, by softmax.hpp's `Slopes`, in the threads of walk.cuh.
//
// A logit is read only by the thread that then writes its gradient, which may so take its place.
#include "ops/loss/walk.cuh"

namespace fusenorm::cuda {
namespace loss {
namespace {

template <class Variant, bool kCapped>
FUSENORM_KERNEL(Variant::most_threads)
void backward_kernel(FUSENORM_PARAMETER LossBackward problem, int block_columns) {
  let_next_kernel_start();
  const int64_t row = block_yz();
  wait_for_previous_kernel();
  if (row >= problem.extent.rows) return;
  const int64_t given = problem.label(row);
  const Slopes slopes =
      slopes_of(problem, upstream_of(problem, row, given), problem.statistics[row]);
  const int label = problem.selects(given) && !slopes.idle ? static_cast<int>(given) : -1;
  const int begin = static_cast<int>(block_x()) * block_columns;
  const int end = begin + smaller(block_columns, static_cast<int>(problem.extent.width) - begin);
  const bool has_label = label >= begin && label < end && thread_of(label - begin) == thread_x();
  float at_label = 0;
  if (has_label)
    at_label = slopes.of_label<Math, kCapped>(problem, logit_at<Variant>(problem, row, label));

  for_each_stretch(begin, end, [&](int start) {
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
           device, problem, loss::backward_columns(plan.geometry));
  });
}

}  // namespace fusenorm::cuda
