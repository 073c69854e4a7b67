// A block's share of a sum over rows. Block b writes partial row b; column_sums.cu adds those up.
#pragma once

#include "cuda/team.cuh"

namespace fusenorm::cuda {

// A thread adds its team's rows in order: in registers, or for a streamed row in the partial row
// itself. Both give the same bits, since a row that wide has a block to itself.
template <class Variant>
class Accumulator {
  using Floats = Values<Variant::vectors>;

 public:
  FUSENORM_DEVICE Accumulator(const ColumnSum& sum, int64_t pitch, const Team<Variant>& team)
      : sum_(sum), pitch_(pitch), team_(team) {}

  FUSENORM_DEVICE void add(const Tile& tile, const Floats& terms) {
    if (!sum_.total) return;
    if constexpr (Variant::streamed) {
      if (!tile.last_pass) return;
      const bool first = tile.row == team_.first_row();
      FUSENORM_UNROLL
      for (int j = 0; j < Variant::vectors; ++j) {
        if (!tile.holds(j)) continue;
        float* partial = partial_row() + tile.column + j * tile.step;
        FUSENORM_UNROLL
        for (int i = 0; i < vector_width; ++i) {
          partial[i] = (first ? 0.0F : partial[i]) + terms.at[j][i];
        }
      }
    } else {
      totals_.add(terms);
    }
  }

  // Adds the block's teams in order and writes the partial row. Every thread must call it.
  FUSENORM_DEVICE void flush() const {
    if (!sum_.total || team_.block >= team_.geometry.row_blocks) return;
    if constexpr (Variant::streamed) {
      if (team_.has(team_.first_row())) return;
      for (int64_t column = thread_x(); column < team_.extent.width; column += team_.threads()) {
        partial_row()[team_.origin + column] = 0;
      }
      return;
    }
    float* staged = shared<Staging>().values;
    const int slots = team_.threads() * vector_width;
    const int thread = thread_y() * team_.threads() + thread_x();
    FUSENORM_UNROLL
    for (int j = 0; j < Variant::vectors; ++j) {
      sync_block();
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i) staged[thread * vector_width + i] = totals_.at[j][i];
      sync_block();
      for (int slot = thread; slot < slots; slot += team_.threads() * team_.geometry.teams) {
        float total = staged[slot];
        for (int other = 1; other < team_.geometry.teams; ++other) {
          total += staged[other * slots + slot];
        }
        const int64_t column = team_.column_of(slot / vector_width) + slot % vector_width +
                               j * team_.lanes() * vector_width;
        if (column < team_.extent.width) partial_row()[team_.origin + column] = total;
      }
    }
  }

 private:
  struct Staging {
    alignas(16) float values[backward_threads * vector_width];
  };

  [[nodiscard]] FUSENORM_DEVICE float* partial_row() const {
    return sum_.partials + team_.block * pitch_;
  }

  const ColumnSum& sum_;
  int64_t pitch_;
  const Team<Variant>& team_;
  Floats totals_{};
};

}  // namespace fusenorm::cuda
