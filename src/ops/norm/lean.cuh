// Norms in 16 bits whose only result is FP8, which instructions bound.
//
// A thread's fixed work costs as much as four vectors do, so each should hold many. The registers
// have room for that if the weights are in x's dtype and no second result is stored.
#pragma once

#include "ops/norm/forward.cuh"
#include "ops/norm/plan.hpp"

namespace fusenorm::cuda {

template <class Chosen, int kMostThreads = forward_threads>
struct LeanVariant : Chosen::Variant {
  using Base = typename Chosen::Variant;
  // Five vectors need 80 registers.
  static constexpr int most_threads = Base::vectors == 5 ? 6 * small_block : kMostThreads;
  static constexpr int team_lanes = Chosen::has(norm::half_warp) ? warp_lanes / 2 : warp_lanes;

  static FUSENORM_DEVICE int lanes(const Geometry& /*geometry*/) { return team_lanes; }

  template <class Function>
  static FUSENORM_DEVICE void with_weight_type(DType dtype, Function function) {
    Base::with_type(dtype, function);
  }
};

template <class Variant, class Problem>
FUSENORM_KERNEL(Variant::most_threads)
void lean_kernel(FUSENORM_PARAMETER Problem problem, FUSENORM_PARAMETER Geometry planned) {
  Geometry geometry = planned;
  assume(problem.sink.plain.data == nullptr);
  if constexpr (Variant::vectors == 5) {
    geometry.warps = 1;
    geometry.clustered = false;
    assume(block_x() == 0);
    assume(thread_x() < warp_lanes);
  }
  normalise<Variant, false, true>(problem, geometry);
}

}  // namespace fusenorm::cuda
