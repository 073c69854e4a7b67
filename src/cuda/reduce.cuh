// Reductions within a thread and within a warp.
#pragma once

#include "cuda/tile.cuh"

namespace fusenorm::cuda {

struct Sum {
  static constexpr float identity = -0.0F;
  static FUSENORM_DEVICE float of(float a, float b) { return a + b; }
};

// Of magnitudes. A NaN wins.
struct Largest {
  static constexpr float identity = 0.0F;
  static FUSENORM_DEVICE float of(float a, float b) { return Math::at_least(a, b); }
};

template <class Operation, int kCount>
FUSENORM_DEVICE float pairwise(const float* values) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    return Operation::of(pairwise<Operation, kCount / 2>(values),
                         pairwise<Operation, kCount / 2>(values + kCount / 2));
  }
}

// Strides rise (1, 2, 4, ...) so that neighbours meet first: that order is the numerical contract.
template <class Operation, int kFirstStride = 1>
FUSENORM_DEVICE float butterfly(float value, int lanes) {
  FUSENORM_UNROLL
  for (int stride = kFirstStride; stride < warp_lanes; stride *= 2) {
    if (stride >= lanes) break;
    value = Operation::of(value, shuffle_xor(value, stride));
  }
  return value;
}

// One value for each vector of a tile.
template <int kVectors>
struct Partials {
  float at[kVectors];
};

template <class Operation, class Variant>
FUSENORM_DEVICE Partials<Variant::vectors> within_vectors(const Tile& tile,
                                                          const Values<Variant::vectors>& values) {
  Partials<Variant::vectors> partials;
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    const float whole = pairwise<Operation, vector_width>(values.at[j]);
    partials.at[j] = select(tile.holds(j), whole, Operation::identity);
    // At most one vector of a row is cut short, so the others branch around its masks.
    if (Variant::ragged && tile.ends_within(j)) {
      float held[vector_width];
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i)
        held[i] = tile.holds(j, i) ? values.at[j][i] : Operation::identity;
      partials.at[j] = pinned(pairwise<Operation, vector_width>(held));
    }
  }
  return partials;
}

// Reduces each vector over runs of `lanes` lanes. Lane l gets the result for vector l % leaves:
// neighbours trade halves of their work, which takes 6 shuffles where a butterfly for each of 4
// vectors takes 20.
template <class Operation, int kVectors>
FUSENORM_DEVICE float across_lanes(const Partials<kVectors>& partials, int lanes) {
  constexpr int leaves = leaves_for<kVectors>;
  float partial[leaves];
  FUSENORM_UNROLL
  for (int j = 0; j < leaves; ++j) partial[j] = j < kVectors ? partials.at[j] : Operation::identity;
  FUSENORM_UNROLL
  for (int stride = 1; stride < leaves; stride *= 2) {
    const bool odd = (thread_x() & stride) != 0;
    FUSENORM_UNROLL
    for (int j = 0; j < kVectors; j += 2 * stride) {
      const float kept = odd ? partial[j + stride] : partial[j];
      const float given = odd ? partial[j] : partial[j + stride];
      partial[j] = Operation::of(kept, shuffle_xor(given, stride));
    }
  }
  return butterfly<Operation, leaves>(partial[0], lanes);
}

}  // namespace fusenorm::cuda
