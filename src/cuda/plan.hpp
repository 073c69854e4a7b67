// Which kernel serves a problem, and with which threads: the steps that the operations' plans
// share. No choice made here changes a forward bit.
#pragma once

#include "core/problems.hpp"
#include "cuda/choice.hpp"
#include "cuda/device.hpp"

namespace fusenorm::cuda {

inline constexpr int vector_width = 8;  // consecutive elements that one thread moves together
inline constexpr int warp_lanes = 32;
inline constexpr int forward_threads = 1024;  // the largest block, at 64 registers a thread
inline constexpr int backward_threads = 512;  // at 128: the sums over rows live in registers
inline constexpr int small_block = 128;  // threads; narrow rows are packed into blocks of this size

// Element-wise addresses and repeated passes do not fit in 64 registers.
FUSENORM_INLINE constexpr int most_forward_threads(bool ragged, bool streamed) {
  return ragged || streamed ? forward_threads / 2 : forward_threads;
}

// A team of lanes * warps * segments threads shares a row. A warp holds an aligned run of
// `vectors * lanes` vectors, of which lane l has l, l + lanes, and so on.
struct Geometry {
  int lanes = warp_lanes;   // a power of two, at least `vectors`; 32 if warps > 1
  int warps = 1;            // of one block; a power of two if clustered or streamed
  int segments = 1;         // blocks
  int teams = 1;            // rows that a block works on at once
  int64_t row_blocks = 1;   // blocks along the rows; too few to cover them, and each one loops
  unsigned slices = 1;      // parts of a row that are normalised apart, each by blocks of its own
  bool clustered = false;   // the segments can reduce together
  unsigned first_wave = 0;  // row blocks that may start before the kernel before has finished
  unsigned rows_ahead = 0;  // from a team's row to the one that it prefetches, if any
  unsigned run = 1;         // consecutive rows that a team takes, where its kernel can
};

enum class Access : uint8_t {
  uniform,  // 16-byte accesses; every row stream has x's dtype, and two strides under 2 GiB
  mixed,    // 16-byte accesses; dtypes are read at run time
  ragged,   // any width, alignment and column stride, an element at a time
};

struct Plan {
  Geometry geometry;
  Choice choice;

  [[nodiscard]] LaunchShape shape() const;
};

// The general kernel for that access.
Choice choose(Access access, DType dtype);

// The smallest team that covers a row, with at most `most_warps` in a block.
Geometry cover(int64_t width, int vectors, int most_warps, int block_threads);

// What a forward kernel is built for, and what its other inputs leave room for.
struct Room {
  int streams = 0;  // see `has_room_for`
  int most_vectors = 4;
  int most_threads = forward_threads;
  bool for_other_formats = false;  // else those have the general number of vectors
  bool lean = false;  // it has more vectors for ragged rows too, and four in part of a warp
};

// A team for each row. Only one that `reduces` must be able to talk across its blocks.
Plan plan_forward(const Extent& extent, Access access, DType dtype, const Sink& sink, bool reduces,
                  Room room, const Gpu& gpu);

// See `Geometry`.
unsigned rows_ahead(const Extent& extent, int column_bytes, const Gpu& gpu);

// The threads of a kernel that sums over rows. They set the order of that sum, so they depend on
// the shape alone. With several `totals`, all the rows of a team add to the same one.
Geometry summing_geometry(int64_t rows, int64_t width, int64_t totals = 1);
int64_t partial_rows(int64_t rows, int64_t width, int64_t totals);
Plan plan_summing(const Extent& extent, Access access, DType dtype, const Gpu& gpu,
                  int64_t totals = 1);

// Adds up the partial rows; with none, it writes zeros.
void launch_column_sums(const ColumnSums& sums, int64_t width, const DeviceScope& device);

}  // namespace fusenorm::cuda
