// The threads that share a row, and their reductions. plan.hpp says which thread holds what.
#pragma once

#include "cuda/access.cuh"
#include "cuda/reduce.cuh"

namespace fusenorm::cuda {

// Where a block works: `block` counts along the rows, and the extent's columns start at `origin`.
struct Place {
  unsigned block = block_yz();
  int64_t origin = 0;
};

// The place of a team that takes its rows from for_each_row.
struct Walk : Place {};

struct TwoSums {
  float first, second;
};

template <class Variant>
class Team {
  using Index = typename Variant::Index;

 public:
  // Every thread of a kernel starts here. The kernel before may still be writing `inputs`, so they
  // cannot be loaded yet; but L2 sees those writes, and can fetch them while that kernel drains.
  template <class Start, class... Streams>
  FUSENORM_DEVICE Team(const Geometry& geometry, const Extent& extent, Start place,
                       const Streams&... inputs)
      : geometry(geometry),
        extent(extent),
        block(place.block),
        origin(static_cast<Index>(place.origin)) {
    if (geometry.clustered) open_mailbox(shared<Mailbox>());
    if (block_yz() < geometry.first_wave) {
      [[maybe_unused]] const int64_t row = std::is_same_v<Start, Walk> ? last_row() : first_row();
      // Prefetches of one line queue up, so a row that all share is left to the first team.
      (prefetch(inputs.row_stride == 0 && row != 0 ? extent.rows : row, inputs), ...);
    }
    wait_for_previous_kernel();
    // Any earlier, and several waiting kernels would crowd their blocks onto the same SMs.
    if (!Variant::small_batch) let_next_kernel_start();
  }

  // The same threads, going on to other rows.
  FUSENORM_DEVICE Team(const Team& before, const Extent& extent)
      : geometry(before.geometry),
        extent(extent),
        block(before.block),
        origin(before.origin),
        round_(before.round_) {}

  // And coming back from them.
  FUSENORM_DEVICE void go_on_from(const Team& other) { round_ = other.round_; }

  [[nodiscard]] FUSENORM_DEVICE int lanes() const {
    return Variant::team_lanes != 0 ? Variant::team_lanes : geometry.lanes;
  }
  [[nodiscard]] FUSENORM_DEVICE int threads() const { return lanes() * geometry.warps; }
  [[nodiscard]] FUSENORM_DEVICE bool leads() const { return (thread_x() | block_x()) == 0; }

  [[nodiscard]] FUSENORM_DEVICE bool has(int64_t row) const {
    return static_cast<Index>(row) < static_cast<Index>(extent.rows);
  }

  [[nodiscard]] FUSENORM_DEVICE int64_t first_row() const {
    return Index{block} * geometry.teams + thread_y();
  }

  // Calls function(row, the row after it) for this team's rows, from the last to the first: what
  // the kernel before touched last is still in L2. The teams of a block take the same number of
  // turns, since they share barriers, so a row may lie past the last.
  template <class Function>
  FUSENORM_DEVICE void for_each_row(Function function) const {
    const auto first = static_cast<Index>(first_row());
    if (block >= geometry.row_blocks || !has(first - thread_y())) return;
    for (auto row = static_cast<Index>(last_row());; row -= row_step()) {
      function(row, row == first ? static_cast<Index>(extent.rows) : row - row_step());
      if (row == first) return;
    }
  }

  // The same, where the registers have room for the next row too: start(row) issues a row's loads,
  // a turn before function(row, what it returned).
  template <class Start, class Function>
  FUSENORM_DEVICE void for_each_started_row(Start start, Function function) const {
    auto next = start(last_row());
    for_each_row([&](int64_t row, int64_t next_row) {
      const auto started = next;
      next = start(next_row);
      function(row, started);
    });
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

  // This thread's columns, whether or not the team has a row.
  [[nodiscard]] FUSENORM_DEVICE Tile columns(Index offset = 0) const {
    const Index column = offset + column_of(thread_x());
    const Index left = static_cast<Index>(extent.width) - column;
    const int remaining = static_cast<int>(Variant::uniform ? left : smaller<Index>(left, 1 << 20));
    return {0, origin + column, lanes() * vector_width, remaining, true};
  }

  [[nodiscard]] FUSENORM_DEVICE Tile tile(int64_t row, Index offset = 0,
                                          bool last_pass = true) const {
    // Always 0. It keeps a loop over rows from holding every element's offset in a register.
    const int unknown = Variant::ragged ? static_cast<int>(row >> 62) : 0;
    const Tile all = columns(offset + unknown);
    return {row, all.column, all.step + unknown, has(row) ? all.remaining : 0, last_pass};
  }

  template <class... Streams>
  FUSENORM_DEVICE void prefetch(int64_t row, const Streams&... streams) const {
    prefetch(tile(row), streams...);
  }

  template <class... Streams>
  FUSENORM_DEVICE void prefetch([[maybe_unused]] const Tile& ahead,
                                const Streams&... streams) const {
    (TileAccess<Variant>{extent, ahead}.prefetch(streams), ...);
  }

  // Prefetches the row `rows_ahead` of each team's, in fewer instructions: one thread calls for
  // all of the block's. They must be one stretch.
  FUSENORM_DEVICE void prefetch_for_block(const Stream& stream) const {
    if (!prefetches_stretches) return prefetch(first_row() + geometry.rows_ahead, stream);
    if ((thread_x() | thread_y()) != 0) return;
    const Index first = Index{block} * geometry.teams + geometry.rows_ahead;
    if (!has(first + geometry.teams - 1)) return;
    const char* start = row_start<Variant>(extent, stream, first);
    const auto bytes = static_cast<uint32_t>(extent.width) * Variant::element_size * geometry.teams;
    const uint32_t head = Variant::ragged ? -reinterpret_cast<std::uintptr_t>(start) % 16 : 0;
    prefetch_stretch(start + head, (bytes - head) / 16 * 16);
  }

  // The pairwise reduction of all the team's tiles, given to every thread.
  template <class Operation>
  FUSENORM_DEVICE float reduce(const Tile& tile, const Values<Variant::vectors>& values) {
    return reduce<Operation>(tile, within_vectors<Operation, Variant>(tile, values));
  }

  template <class Operation>
  FUSENORM_DEVICE float reduce(const Tile&, const Partials<Variant::vectors>& partials) {
    if (geometry.warps == 1) return in_warp<Operation>(partials, lanes());
    // Three runs of 32 vectors are no whole branch of the tree, so each gets a slot of its own.
    float total = Variant::vectors == 3
                      ? across_warps<Operation, 3>(across_lanes<Operation>(partials, warp_lanes))
                      : across_warps<Operation, 1>(in_warp<Operation>(partials, warp_lanes));
    if (geometry.clustered) total = across_blocks<Operation, 1>(total);
    ++round_;
    return total;
  }

  // The same sums as two reductions give, for one wait. For blocks of at most 16 warps.
  FUSENORM_DEVICE TwoSums sum_both(const Partials<Variant::vectors>& first,
                                   const Partials<Variant::vectors>& second) {
    if (Variant::vectors == 3 || geometry.warps == 1)
      return {in_warp<Sum>(first, lanes()), in_warp<Sum>(second, lanes())};
    // From here on, odd lanes carry the second sum.
    const unsigned lane = thread_x() % warp_lanes, odd = lane % 2;
    const float mine = in_warp<Sum>(first, warp_lanes), theirs = in_warp<Sum>(second, warp_lanes);
    float* slots = shared<Slots>().at[round_ & 1][thread_y()];
    if (lane < 2) slots[16 * odd + thread_x() / warp_lanes] = odd != 0 ? theirs : mine;
    if (thread_x() < warp_lanes && lane % 16 >= static_cast<unsigned>(geometry.warps))
      slots[lane] = Sum::identity;
    sync_block();
    float total = butterfly<Sum, 2>(pairwise<Sum, 8>(slots + 16 * odd + 4 * (lane & 2)), 4);
    if (geometry.clustered) total = across_blocks<Sum, 2>(total);
    ++round_;
    return {shuffle_from(total, 0, 2), shuffle_from(total, 1, 2)};
  }

  const Geometry& geometry;
  const Extent& extent;
  const unsigned block;
  const Index origin;

 private:
  // Two sets take turns, so one barrier a reduction is enough.
  struct Slots {
    alignas(16) float at[2][8][warp_lanes];  // a block has at most 8 teams of several warps
  };

  template <class Operation>
  static FUSENORM_DEVICE float in_warp(const Partials<Variant::vectors>& partials, int lanes) {
    return butterfly<Operation>(across_lanes<Operation>(partials, lanes), Variant::leaves);
  }

  [[nodiscard]] FUSENORM_DEVICE Index row_step() const {
    return static_cast<Index>(geometry.row_blocks) * geometry.teams;
  }

  [[nodiscard]] FUSENORM_DEVICE int64_t last_row() const {
    const Index top = Index{block} * geometry.teams;
    const Index turns = has(top) ? (static_cast<Index>(extent.rows) - 1 - top) / row_step() : 0;
    return static_cast<Index>(first_row()) + turns * row_step();
  }

  // The first `kParts` lanes of each warp bring a total. Each thread adds 8 slots itself, which is
  // quicker than three more shuffles; but where instructions are the bound, shuffles are fewer.
  template <class Operation, unsigned kParts>
  FUSENORM_DEVICE float across_warps(float total) const {
    constexpr unsigned each = 8;
    const unsigned count = geometry.warps * kParts, lane = thread_x() % warp_lanes;
    float* slots = shared<Slots>().at[round_ & 1][thread_y()];
    const unsigned own = thread_x() / warp_lanes * kParts + (kParts == 1 ? 0 : lane);
    if constexpr (Variant::lean) {
      if (lane < kParts) slots[own] = total;
      sync_block();
      total = select(lane < count, slots[lane], Operation::identity);
      return butterfly<Operation>(total, warp_lanes);
    }
    const bool pads = thread_x() - count < warp_lanes - count;  // the first warp fills the rest
    if (pads || lane < kParts) slots[pads ? thread_x() : own] = pads ? Operation::identity : total;
    sync_block();
    const bool many = count > each;
    total = pairwise<Operation, each>(slots + (many ? thread_x() * each % warp_lanes : 0));
    return many ? butterfly<Operation>(total, warp_lanes / each) : total;
  }

  // Lane l brings and gets total l % kTotals.
  template <class Operation, unsigned kTotals>
  FUSENORM_DEVICE float across_blocks(float total) const {
    const int count = kTotals * geometry.segments;
    const float* totals = swap_totals<kTotals>(shared<Mailbox>(), round_, count, total);
    return butterfly<Operation, kTotals>(totals[thread_x() & (count - 1)], count);
  }

  unsigned round_ = 0;
};

}  // namespace fusenorm::cuda
