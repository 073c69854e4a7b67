#include "ops/row_fp8/plan.hpp"

#include "cuda/splitting.hpp"

namespace fusenorm::cuda {

row_fp8::Walk row_fp8::walk_over(int64_t rows, int64_t width, DType dtype) {
  constexpr int most_resident = 8;  // blocks of an SM; each one more is a partial row more
  const int64_t packets = width * size_of(dtype) / packet_bytes;
  Walk walk;
  // Two blocks in an SM hide each other's barriers.
  while (walk.vectors < held_packets && packets > walk.vectors * forward_threads / 2)
    walk.vectors *= 2;
  const auto threads = divide_up<int64_t>(packets, walk.vectors);
  walk.segments = static_cast<int>(divide_up<int64_t>(threads, forward_threads));
  walk.threads = static_cast<int>(round_up(divide_up<int64_t>(threads, walk.segments), warp_lanes));
  walk.batches = divide_up(static_cast<int>(rows), held_packets / walk.vectors);
  const int resident = smaller(forward_threads / walk.threads, most_resident);
  const int wave = larger(resident * static_cast<int>(nominal_multiprocessors) / walk.segments, 1);
  walk.blocks = divide_up(walk.batches, divide_up(walk.batches, wave));
  return walk;
}

Geometry row_fp8::tiles_over(const Extent& extent, DType dtype, int packets) {
  const int64_t in_row = extent.width * size_of(dtype) / packet_bytes;
  return {.warps = tile_rows / product_multiple * packets / warp_lanes,
          .segments = static_cast<int>(divide_up<int64_t>(in_row, packets)),
          .row_blocks = divide_up<int64_t>(extent.rows, tile_rows)};
}

row_fp8::Walk plan_for(const RowCast& problem, const Gpu& /*gpu*/) {
  return row_fp8::walk_over(problem.extent.rows, problem.extent.width, problem.x.dtype);
}

LaunchShape plan_for(const ColumnScales& problem, const Gpu& /*gpu*/) {
  const auto blocks = divide_up<int64_t>(problem.extent.width, row_fp8::scale_columns);
  return {.grid_x = static_cast<unsigned>(blocks), .block_x = forward_threads};
}

LaunchShape plan_for(const ColumnCast& problem, const Gpu& /*gpu*/) {
  return Plan{row_fp8::tiles_over(problem.extent, problem.x.dtype, row_fp8::tile_packets)}.shape();
}

LaunchShape plan_for(const BothCasts& problem, const Gpu& /*gpu*/) {
  return Plan{row_fp8::tiles_over(problem.extent, problem.columns.x.dtype, warp_lanes)}.shape();
}

LaunchShape plan_for(const GatedCast& problem, const Gpu& /*gpu*/) {
  return Plan{row_fp8::tiles_over(problem.extent, problem.columns.x.dtype, warp_lanes)}.shape();
}

LaunchShape plan_for(const RowMaxima& problem, const Gpu& /*gpu*/) {
  const auto blocks = divide_up<int64_t>(problem.extent.width, row_fp8::maxima_threads);
  return {.grid_x = static_cast<unsigned>(blocks), .block_x = row_fp8::maxima_threads};
}

}  // namespace fusenorm::cuda
