// Norms in 16 bits whose only result is FP8, which instructions bound.
//
// A thread's fixed work costs as much as three vectors do, so each should hold many and test for
// little. The registers have room if the weights are in x's dtype and no second result is stored.
#pragma once

#include "ops/norm/forward.cuh"
#include "ops/norm/plan.hpp"

namespace fusenorm::cuda {

template <class Chosen, int kMostThreads, int kLanes>
struct LeanVariant : Chosen::Variant {
  using Base = typename Chosen::Variant;
  static constexpr bool lean = true;
  static constexpr bool one_warp = Chosen::has(norm::one_warp);
  static constexpr int team_lanes = kLanes;
  // Five vectors need 80 registers, and so do ragged rows.
  static constexpr int most_threads =
      Base::vectors == 5 || Base::ragged ? 6 * small_block : kMostThreads;

  template <class Function>
  static FUSENORM_DEVICE void with_weight_type(DType dtype, Function function) {
    Base::with_type(dtype, function);
  }
};

template <class Variant, class Problem>
FUSENORM_KERNEL(Variant::most_threads)
void lean_kernel(FUSENORM_PARAMETER Problem given, FUSENORM_PARAMETER Geometry planned) {
  Problem problem = given;
  problem.sink.plain.data = nullptr;
  Geometry geometry = planned;
  geometry.clustered = false;
  assume(block_x() == 0);
  if constexpr (Variant::one_warp) {
    geometry.warps = 1;
    assume(thread_x() < warp_lanes);
  }
  normalise<Variant, false, true>(problem, geometry);
}

template <class Chosen, int kMostThreads = forward_threads, class Problem>
void launch_lean(const Problem& problem, const Plan& plan, const DeviceScope& device) {
  const auto with_lanes = [&]<int kLanes>() {
    launch(lean_kernel<LeanVariant<Chosen, kMostThreads, kLanes>, Problem>, plan.shape(), device,
           problem, plan.geometry);
  };
  constexpr Choice choice = Chosen::choice;
  if constexpr (choice.ragged || (choice.vectors == 4 && !choice.has(norm::one_warp))) {
    with_lanes.template operator()<warp_lanes>();
  } else if constexpr (choice.vectors == 5) {
    // These widths leave the most lanes idle, and constants save a twentieth of the instructions.
    if (plan.geometry.lanes == 8) return with_lanes.template operator()<8>();
    if (plan.geometry.lanes == 16) return with_lanes.template operator()<16>();
    with_lanes.template operator()<warp_lanes>();
  } else {
    with_lanes.template operator()<0>();
  }
}

}  // namespace fusenorm::cuda
