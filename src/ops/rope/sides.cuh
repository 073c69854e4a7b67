// What RoPE's kernels share: which of q and k a block works on, and where a head's tables are.
#pragma once

#include "cuda/team.cuh"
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

}  // namespace fusenorm::cuda
