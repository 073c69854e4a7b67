// A block's share of a sum over rows. Block b writes partial row b; column_sums.cu adds those up.
#pragma once

#include "cuda/team.cuh"

namespace fusenorm::cuda {

// A thread adds its team's rows in turn: in registers, or for a streamed row in the partial row
// itself. Both give the same bits, since a row that wide has a block to itself.
template <class Variant>
class Accumulator {
  using Floats = Values<Variant::vectors>;

 public:
  FUSENORM_DEVICE Accumulator(const ColumnSum& sum, int64_t pitch, const Team<Variant>& team)
      : sum_(sum), pitch_(pitch), team_(team) {
    if constexpr (Variant::streamed) {
      if (!wanted()) return;
      for (int64_t offset = 0; offset < team.extent.width; offset += team.span()) {
        update(partial_row(), team.columns(offset), [](int, int, float) { return 0.0F; });
      }
    }
  }

  // Adds the product of one or two tiles' values.
  template <class... Factor>
  FUSENORM_DEVICE void add(const Tile& tile, const Floats& terms, const Factor&... factor) {
    if (!Variant::usual && !sum_.total) return;
    const auto step = [&](int j, int i, float total) {
      return Math::multiply_add(terms.at[j][i], (factor.at[j][i] * ... * 1.0F), total);
    };
    if constexpr (Variant::streamed) {
      if (tile.last_pass) update(partial_row(), tile, step);
    } else {
      totals_.fill([&](int j, int i) { return step(j, i, totals_.at[j][i]); });
    }
  }

  // Adds the block's teams in order and writes the partial row. Every thread must call it.
  FUSENORM_DEVICE void flush() const {
    if (Variant::streamed || !wanted()) return;
    float* staged = shared<Staging>().values;
    const int slots = team_.threads() * vector_width;
    const int thread = thread_y() * team_.threads() + thread_x();
    FUSENORM_UNROLL
    for (int j = 0; j < Variant::vectors; ++j) {
      sync_block();
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i) staged[thread * vector_width + i] = totals_.at[j][i];
      sync_block();
      for (int slot = thread * 4; slot < slots;
           slot += team_.threads() * team_.geometry.teams * 4) {
        const int64_t column = team_.column_of(slot / vector_width) + slot % vector_width +
                               j * team_.lanes() * vector_width;
        write_four(reinterpret_cast<const Four*>(staged + slot), slots / 4, column);
      }
    }
  }

  // With several totals a block's teams add to different ones, so each writes a partial row.
  FUSENORM_DEVICE void flush_each_team() const {
    if (Variant::streamed || !wanted()) return;
    update(sum_.partials + team_.first_row() * pitch_, team_.columns(),
           [&](int j, int i, float) { return totals_.at[j][i]; });
  }

 private:
  struct Staging {
    alignas(16) float values[backward_threads * vector_width];
  };

  [[nodiscard]] FUSENORM_DEVICE bool wanted() const {
    return sum_.total && team_.block < team_.geometry.row_blocks;
  }

  [[nodiscard]] FUSENORM_DEVICE float* partial_row() const {
    return sum_.partials + team_.block * pitch_;
  }

  FUSENORM_DEVICE void write_four(const Four* staged, int team_stride, int64_t column) const {
    Four total = *staged;
    for (int other = 1; other < team_.geometry.teams; ++other) {
      const Four terms = staged[other * team_stride];
      FUSENORM_UNROLL
      for (int i = 0; i < 4; ++i) total.at[i] += terms.at[i];
    }
    float* target = partial_row() + team_.origin + column;
    if constexpr (Variant::ragged) {
      FUSENORM_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (column + i < team_.extent.width) target[i] = total.at[i];
      }
    } else if (column < team_.extent.width) {
      *reinterpret_cast<Four*>(target) = total;
    }
  }

  template <class Step>
  FUSENORM_DEVICE void update(float* row, const Tile& tile, Step step) const {
    float* partial = row + tile.column;
    FUSENORM_UNROLL
    for (int j = 0; j < Variant::vectors; ++j) {
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i) {
        float& total = partial[j * tile.step + i];
        if (tile.holds(j, i)) total = step(j, i, total);
      }
    }
  }

  const ColumnSum& sum_;
  int64_t pitch_;
  const Team<Variant>& team_;
  Floats totals_{};
};

}  // namespace fusenorm::cuda
