// What RoPE's kernels share: which of q and k a block works on, where a head's tables are, and the
// way back through the norm.
#pragma once

#include "cuda/accumulator.cuh"
#include "cuda/norm.cuh"
#include "ops/rope/plan.hpp"

namespace fusenorm::cuda {

// q's blocks come first.
FUSENORM_DEVICE const RopeSide& side_of_block(const RopeProblem& problem, unsigned q_blocks) {
  return problem.sides[block_yz() >= q_blocks ? 1 : 0];
}

FUSENORM_DEVICE Place place_in_side(unsigned q_blocks) {
  return {block_yz() - (block_yz() >= q_blocks ? q_blocks : 0)};
}

// Of a table or a weight, which may have any strides.
template <class Variant>
FUSENORM_DEVICE const char* shared_row(const Extent& extent, const Stream& stream, int64_t row) {
  if constexpr (Variant::uniform && Variant::element_size == 2) {
    const auto index = static_cast<uint32_t>(row);
    const uint32_t middle_steps = extent.inner.divide_short(index);
    return stream.data + index * stream.row_stride + middle_steps * stream.middle_carry +
           extent.middle.divide_short(middle_steps) * stream.outer_carry;
  } else {
    return extent.row_start(stream, row);
  }
}

// Walks a team's rows of one side. load(access, meanwhile) gives a tile's x, and its gradient from
// before the rotation; it calls `meanwhile` once its loads are issued. weigh(access, g) multiplies
// by the weight.
template <class Variant, class Load, class Weigh>
FUSENORM_DEVICE void through_head_norms(const RopeSide& side, Team<Variant>& team,
                                        Accumulator<Variant>& dweight, Load load, Weigh weigh) {
  using State = Factors<Variant::vectors>;
  team.for_each_row([&](int64_t row, int64_t next_row) {
    const float r = team.has(row) ? side.statistics[row] : 0.0F;
    const auto factors = load_row(team, row, [&](const Tile& tile) {
      const TileAccess<Variant> access{side.extent, tile};
      State state = load(access, [&] {
        if (Variant::streamed || !team.has(next_row)) return;
        team.prefetch(next_row, side.terms.x, side.dy);
        prefetch_to_l2(side.statistics + next_row);
      });
      state.n.scale(r);
      dweight.add(tile, state.g, state.n);
      weigh(access, state.g);
      return state;
    });
    through_norm(factors, side, false, r).finish([&](const Tile& tile, const State& state) {
      if (side.out) TileAccess<Variant>{side.extent, tile}.store(side.out, state.g);
    });
  });
}

}  // namespace fusenorm::cuda
