// How the losses' kernels cover a row: the warps of a block take its stretches in turn.
// Which thread meets which class does not depend on the row's alignment, strides or dtype.
#pragma once

#include "cuda/access.cuh"
#include "ops/loss/plan.hpp"
#include "ops/loss/softmax.hpp"

namespace fusenorm::cuda::loss {

using Floats = Values<vectors>;

// The whole of a warp takes the same steps. `step` gets the column at which each stretch starts.
template <class Step>
FUSENORM_DEVICE void for_each_stretch(int begin, int end, Step step) {
  const int round = static_cast<int>(threads_x()) / warp_lanes * stretch;
  for (int start = begin + static_cast<int>(thread_x()) / warp_lanes * stretch; start < end;
       start += round) {
    step(start);
  }
}

FUSENORM_DEVICE Tile tile_at(const Loss& problem, int64_t row, int start) {
  const int column = start + static_cast<int>(thread_x()) % warp_lanes * vector_width;
  return {.row = row,
          .column = column,
          .step = warp_lanes * vector_width,
          .remaining = static_cast<int>(problem.extent.width) - column,
          .last_pass = true};
}

// The thread that meets this column, counted from its block's first.
FUSENORM_DEVICE unsigned thread_of(unsigned column) {
  return column / stretch * warp_lanes % threads_x() + column / vector_width % warp_lanes;
}

FUSENORM_DEVICE int column_of(const Tile& tile, int vector, int element) {
  return static_cast<int>(tile.column) + vector * tile.step + element;
}

template <class Variant>
FUSENORM_DEVICE float logit_at(const Loss& problem, int64_t row, int64_t column) {
  using Single = cuda::Variant<typename Variant::Type, 1, Form::any, true>;
  const Tile tile{.row = row, .column = column, .step = 0, .remaining = 1, .last_pass = true};
  return TileAccess<Single>{problem.extent, tile}.load(problem.logits).at[0][0];
}

}  // namespace fusenorm::cuda::loss
