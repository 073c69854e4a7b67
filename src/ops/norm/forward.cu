// The norms without modulation. forward.cuh has the formula.
#include "ops/norm/forward.cuh"
#include "ops/norm/lean.cuh"
#include "ops/norm/plan.hpp"
#include "ops/norm/small_batch.cuh"

namespace fusenorm::cuda {
namespace {

template <class Variant, bool kResidual, bool kQuantized>
FUSENORM_KERNEL(Variant::most_threads)
void norm_forward_kernel(FUSENORM_PARAMETER NormForward problem,
                         FUSENORM_PARAMETER Geometry geometry) {
  normalise<Variant, kResidual, kQuantized>(problem, geometry);
}

// A branch among the loads would put the weight's off until x has come, so none is left there.
template <class Type, bool kResidual, bool kQuantized, bool kRoundSum>
FUSENORM_KERNEL(norm::small_batch_threads)
void small_batch_kernel(FUSENORM_PARAMETER SmallBatch call) {
  NormForward problem = call.unpack<kQuantized>();
  problem.terms.round_sum = kRoundSum;
  const Geometry geometry{.warps = static_cast<int>(threads_x() / warp_lanes)};
  assume(!kResidual || problem.new_residual.data != nullptr);
  assume(block_x() == 0);
  assume(thread_y() == 0);
  assume(geometry.warps != 1);
  normalise<SmallBatchVariant<Type>, kResidual, kQuantized>(problem, geometry);
}

}  // namespace

void launch_planned(const NormForward& problem, const Plan& plan, const DeviceScope& device) {
  if (plan.choice.has(norm::staged)) return norm::launch_staged(problem, plan, device);
  with_choice<norm::forward_is_built, norm::takes_any_codes>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    constexpr bool residual = Chosen::has(norm::with_residual), fp8 = Chosen::has(norm::with_fp8);
    if constexpr (Chosen::has(norm::small_batch)) {
      launch(
          small_batch_kernel<typename Variant::Type, residual, fp8, Chosen::has(norm::rounds_sum)>,
          plan.shape(), device, SmallBatch::of(problem));
    } else if constexpr (Chosen::has(norm::lean)) {
      launch_lean<Chosen>(problem, plan, device);
    } else {
      launch(norm_forward_kernel<Variant, residual, fp8>, plan.shape(), device, problem,
             plan.geometry);
    }
  });
}

}  // namespace fusenorm::cuda
