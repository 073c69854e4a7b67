// Norms in 16 bits whose only result is FP8, which instructions bound.
//
// A thread's fixed work costs as much as three vectors do, so each should hold many and test for
// little. The registers have room if the weights are in x's dtype and no second result is stored.
#pragma once

#include "ops/norm/forward.cuh"
#include "ops/norm/plan.hpp"

namespace fusenorm::cuda {

template <class Chosen, int kMostThreads = forward_threads>
struct LeanVariant : Chosen::Variant {
  using Base = typename Chosen::Variant;
  static constexpr bool lean = true;
  static constexpr bool one_warp = Chosen::has(norm::one_warp);
  static constexpr bool whole_warps = Base::ragged || (Base::whole_warps && !one_warp);
  // Five vectors need 80 registers, and so do ragged rows.
  static constexpr int most_threads =
      Base::vectors == 5 || Base::ragged ? 6 * small_block : kMostThreads;

  static FUSENORM_DEVICE int lanes(const Geometry& geometry) {
    return whole_warps ? warp_lanes : geometry.lanes;
  }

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

}  // namespace fusenorm::cuda
