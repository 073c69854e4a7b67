// The norms with modulation, and the gated add alone. ops/norm/forward.cuh has the formula.
#include "ops/modulation/plan.hpp"
#include "ops/norm/lean.cuh"

namespace fusenorm::cuda {
namespace {

template <class Variant, bool kResidual, bool kQuantized>
FUSENORM_KERNEL(Variant::most_threads)
void modulated_forward_kernel(FUSENORM_PARAMETER ModulatedForward problem,
                              FUSENORM_PARAMETER Geometry geometry) {
  normalise<Variant, kResidual, kQuantized>(problem, geometry);
}

}  // namespace

void launch_planned(const ModulatedForward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<modulation::forward_is_built, having<norm::with_fp8>>(
      plan, [&]<class Chosen>(Chosen) {
        using Variant = typename Chosen::Variant;
        if constexpr (Chosen::has(norm::lean)) {
          launch_lean<Chosen, modulation::lean_threads>(problem, plan, device);
        } else {
          launch(modulated_forward_kernel<Variant, Chosen::has(norm::with_residual),
                                          Chosen::has(norm::with_fp8)>,
                 plan.shape(), device, problem, plan.geometry);
        }
      });
}

}  // namespace fusenorm::cuda
