// The threads of the casts with row scales. Each moves packets of 16 bytes.
#pragma once

#include "cuda/plan.hpp"
#include "ops/row_fp8/problem.hpp"

namespace fusenorm::cuda {
namespace row_fp8 {

inline constexpr int packet_bytes = 16;
inline constexpr int held_packets = 4;  // by a thread of the row cast: of one row, two or four

// One wave of blocks, each of which walks its share of the rows.
struct Walk {
  int vectors = 1;  // a thread's packets in one row
  int threads = warp_lanes;
  int segments = 1;  // blocks that share a row
  int batches = 0, blocks = 0;
};

// It depends on the shape alone, since it sets the size of the workspace.
Walk walk_over(int64_t rows, int64_t width, DType dtype);

// A block that finds the columns' scales takes so many columns, four to a thread.
inline constexpr int scale_columns = 32;

// A block of the column cast: each thread has one packet of 16 rows.
inline constexpr int tile_rows = 128, tile_packets = 16;
inline constexpr int tile_threads = tile_rows / product_multiple * tile_packets;

// A block that writes by rows too has as many rows, but each warp lies along 16 of them.
inline constexpr int wide_tile_warps = tile_rows / product_multiple;
inline constexpr int wide_tile_threads = wide_tile_warps * warp_lanes;

// The tiles that cover a matrix, for tiles of so many packets a row.
Geometry tiles_over(const Extent& extent, DType dtype, int packets);

inline constexpr int maxima_threads = 128;

}  // namespace row_fp8

row_fp8::Walk plan_for(const RowCast& problem, const Gpu& gpu);
LaunchShape plan_for(const ColumnScales& problem, const Gpu& gpu);
LaunchShape plan_for(const ColumnCast& problem, const Gpu& gpu);
LaunchShape plan_for(const BothCasts& problem, const Gpu& gpu);
LaunchShape plan_for(const GatedCast& problem, const Gpu& gpu);
LaunchShape plan_for(const RowMaxima& problem, const Gpu& gpu);

void launch_planned(const RowCast& problem, const row_fp8::Walk& walk, const DeviceScope& device);
void launch_planned(const ColumnScales& problem, const LaunchShape& shape,
                    const DeviceScope& device);
void launch_planned(const ColumnCast& problem, const LaunchShape& shape, const DeviceScope& device);
void launch_planned(const BothCasts& problem, const LaunchShape& shape, const DeviceScope& device);
void launch_planned(const GatedCast& problem, const LaunchShape& shape, const DeviceScope& device);
void launch_planned(const RowMaxima& problem, const LaunchShape& shape, const DeviceScope& device);

}  // namespace fusenorm::cuda
