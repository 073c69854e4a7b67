// How a thread that has a tile of a token reaches the token's permuted rows.
#pragma once

#include "cuda/tile.cuh"
#include "ops/moe/problem.hpp"

namespace fusenorm::cuda {

// The same columns of another row; or for -1 of none, which reads as zeros.
FUSENORM_DEVICE Tile moved(Tile tile, int64_t row) {
  tile.row = larger<int64_t>(row, 0);
  tile.remaining = row < 0 ? 0 : tile.remaining;
  return tile;
}

// A token's choices from the `first` on, loaded together. One that it lacks has the row -1.
template <int kCount>
struct Choices {
  FUSENORM_DEVICE Choices(const Routed& problem, int64_t token, int first) {
    FUSENORM_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const int64_t slot = token * problem.choices + first + j;
      const bool exists = token < problem.tokens.rows && first + j < problem.choices;
      rows[j] = exists ? problem.row_of(slot) : -1;
      weights[j] = exists && problem.weights ? problem.weights.read(slot) : 1.0F;
    }
  }

  int64_t rows[kCount];
  float weights[kCount];
};

}  // namespace fusenorm::cuda
