// The threads that share a row, and their reductions. plan.hpp says which thread holds what.
#pragma once

#include "cuda/access.cuh"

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

// Reduces each vector of a tile over runs of `lanes` lanes. Lane l gets the result for vector
// l % vectors: neighbours trade halves of their work, which takes 6 shuffles where a butterfly for
// each of 4 vectors takes 20.
template <class Operation, class Variant>
FUSENORM_DEVICE float reduce_vectors(const Tile& tile, const Values<Variant::vectors>& values,
                                     int lanes) {
  constexpr int vectors = Variant::vectors;
  float partial[vectors];
  FUSENORM_UNROLL
  for (int j = 0; j < vectors; ++j) {
    float held[vector_width];
    FUSENORM_UNROLL
    for (int i = 0; i < vector_width; ++i) {
      held[i] = !Variant::ragged || tile.holds(j, i) ? values.at[j][i] : Operation::identity;
    }
    partial[j] =
        select(tile.holds(j), pairwise<Operation, vector_width>(held), Operation::identity);
  }
  FUSENORM_UNROLL
  for (int stride = 1; stride < vectors; stride *= 2) {
    const bool odd = (thread_x() & stride) != 0;
    FUSENORM_UNROLL
    for (int j = 0; j < vectors; j += 2 * stride) {
      const float kept = odd ? partial[j + stride] : partial[j];
      const float given = odd ? partial[j] : partial[j + stride];
      partial[j] = Operation::of(kept, shuffle_xor(given, stride));
    }
  }
  return butterfly<Operation, vectors>(partial[0], lanes);
}

template <class Variant>
class Team {
  using Index = typename Variant::Index;

 public:
  // Every thread of a kernel starts here. `block` counts along the rows, and the extent's columns
  // start at `origin`.
  FUSENORM_DEVICE Team(const Geometry& geometry, const Extent& extent, unsigned block = block_yz(),
                       Index origin = 0)
      : geometry(geometry), extent(extent), block(block), origin(origin) {
    if (geometry.release_early) let_next_kernel_start();
    // A block's shared memory may be written only once that block is known to run.
    if (geometry.clustered) meet_cluster();
    wait_for_previous_kernel();
  }

  [[nodiscard]] FUSENORM_DEVICE int lanes() const { return Variant::lanes(geometry); }
  [[nodiscard]] FUSENORM_DEVICE int threads() const { return lanes() * geometry.warps; }
  [[nodiscard]] FUSENORM_DEVICE bool leads() const { return (thread_x() | block_x()) == 0; }

  [[nodiscard]] FUSENORM_DEVICE bool has(int64_t row) const {
    return static_cast<Index>(row) < static_cast<Index>(extent.rows);
  }

  [[nodiscard]] FUSENORM_DEVICE int64_t first_row() const {
    return Index{block} * geometry.teams + thread_y();
  }

  // Calls function(row, the row after it) for this team's rows. The teams of a block take the same
  // number of turns, since they share barriers: a row may lie past the last.
  template <class Function>
  FUSENORM_DEVICE void for_each_row(Function function) const {
    const Index stride = static_cast<Index>(geometry.row_blocks) * geometry.teams;
    if (block >= geometry.row_blocks) return;
    for (auto row = static_cast<Index>(first_row()); has(row - thread_y()); row += stride) {
      function(row, row + stride);
    }
  }

  // The columns that one block's threads of the team hold at once.
  [[nodiscard]] FUSENORM_DEVICE int span() const {
    return threads() * Variant::vectors * vector_width;
  }

  // The first column of a thread, in the first span that this block holds.
  [[nodiscard]] FUSENORM_DEVICE Index column_of(unsigned thread) const {
    const unsigned lane = thread % warp_lanes;
    return Index{block_x()} * span() + ((thread - lane) * Variant::vectors + lane) * vector_width;
  }

  [[nodiscard]] FUSENORM_DEVICE Tile tile(int64_t row, Index offset = 0,
                                          bool last_pass = true) const {
    // Always 0. It keeps a loop over rows from holding every element's offset in a register.
    const int unknown = Variant::ragged ? static_cast<int>(row >> 62) : 0;
    const Index column = offset + column_of(thread_x()) + unknown;
    const Index left = static_cast<Index>(extent.width) - column;
    const int remaining = static_cast<int>(Variant::uniform ? left : smaller<Index>(left, 1 << 20));
    return {row, origin + column, lanes() * vector_width + unknown, has(row) ? remaining : 0, last_pass};
  }

  template <class... Streams>
  FUSENORM_DEVICE void prefetch(int64_t row, const Streams&... streams) const {
    const Tile ahead = tile(row);
    (TileAccess<Variant>{extent, ahead}.prefetch(streams), ...);
  }

  // The pairwise reduction of all the team's tiles, given to every thread.
  template <class Operation>
  FUSENORM_DEVICE float reduce(const Tile& tile, const Values<Variant::vectors>& values) {
    float total = reduce_vectors<Operation, Variant>(tile, values, lanes());
    total = butterfly<Operation>(total, Variant::vectors);
    if (geometry.warps == 1) return total;
    // Two sets of slots take turns, so one barrier a reduction is enough.
    turn_ ^= 1;
    total = across_warps<Operation>(total);
    return geometry.clustered ? across_blocks<Operation>(total) : total;
  }

  const Geometry& geometry;
  const Extent& extent;
  const unsigned block;
  const Index origin;

 private:
  struct Slots {
    alignas(16) float of_warps[2][8][warp_lanes];  // a block has at most 8 teams of several warps
    float of_blocks[2][largest_cluster];
  };

  // Each thread adds 8 slots itself, which is quicker than three more shuffles.
  template <class Operation>
  FUSENORM_DEVICE float across_warps(float total) const {
    constexpr int each = 8;
    float* slots = shared<Slots>().of_warps[turn_][thread_y()];
    if (thread_x() % warp_lanes == 0) slots[thread_x() / warp_lanes] = total;
    if (thread_x() < warp_lanes && static_cast<int>(thread_x()) >= geometry.warps) {
      slots[thread_x()] = Operation::identity;
    }
    sync_block();
    if (geometry.warps <= each) return pairwise<Operation, each>(slots);
    total = pairwise<Operation, each>(slots + thread_x() * each % warp_lanes);
    return butterfly<Operation>(total, warp_lanes / each);
  }

  template <class Operation>
  FUSENORM_DEVICE float across_blocks(float total) const {
    float* slots = shared<Slots>().of_blocks[turn_];
    const unsigned blocks = geometry.segments;
    if (thread_x() < blocks) *in_block(slots + block_x(), thread_x()) = total;
    sync_cluster();
    return butterfly<Operation>(slots[thread_x() & (blocks - 1)], blocks);
  }

  int turn_ = 0;
};

}  // namespace fusenorm::cuda
