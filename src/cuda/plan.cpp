#include "cuda/plan.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "cuda/classify.hpp"

namespace fusenorm::cuda {
namespace {

int power_of_two_at_least(int64_t value) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(value)));
}

// For a row that is too wide for a cluster, or a card without them: one block walks it.
void stream(Plan& plan) {
  plan.geometry.segments = 1;
  plan.geometry.warps = most_forward_threads(false, true) / warp_lanes;
  plan.choice = {.ragged = plan.choice.ragged, .streamed = true};
}

// Lets a row that spans several blocks be reduced. The pieces must be aligned powers of two, as the
// pairwise sum's are.
void join_segments(Plan& plan, const Gpu& gpu, int most_warps) {
  Geometry& geometry = plan.geometry;
  if (geometry.segments == 1) return;
  if (geometry.segments > gpu.largest_cluster) return stream(plan);
  // With two blocks on an SM, one loads while the other waits for its cluster.
  const int split =
      most_warps == warp_lanes && 2 * geometry.segments <= gpu.largest_cluster ? 2 : 1;
  geometry.warps = most_warps / split;
  geometry.segments = power_of_two_at_least(geometry.segments) * split;
  geometry.clustered = true;
}

// The count with the fewest instructions. Empty places cost as much as full ones, and a thread's
// fixed work about two vectors more.
int vectors_for(int64_t width, DType dtype, Room room, bool other_format) {
  const auto cost = [&](int vectors) {
    const Geometry team = cover(width, vectors, warp_lanes, small_block);
    return int64_t{team.lanes} * team.warps * team.segments * (vectors + 2);
  };
  const int64_t runs = divide_up<int64_t>(width, int64_t{warp_lanes} * vector_width);
  int best = general_vectors;
  for (int vectors = best + 1; vectors <= room.most_vectors; ++vectors) {
    // Team::reduce has 32 slots for a team of three. One of five is at most a warp.
    const bool suits = vectors == 3   ? runs <= 30 && !other_format
                       : vectors == 4 ? runs > 2 || room.lean
                                      : runs <= 5;
    if (suits && has_room_for(vectors, room.streams, size_of(dtype)) && cost(vectors) <= cost(best))
      best = vectors;
  }
  return best;
}

}  // namespace

Choice choose(Access access, DType dtype) {
  return {.element = access == Access::uniform ? element_of(dtype) : Element::any,
          .ragged = access == Access::ragged};
}

Geometry cover(int64_t width, int vectors, int most_warps, int block_threads) {
  const int64_t threads = divide_up<int64_t>(width, int64_t{vector_width} * vectors);
  const int64_t warps = divide_up<int64_t>(threads, warp_lanes);
  Geometry geometry;
  geometry.lanes = power_of_two_at_least(std::clamp<int64_t>(threads, vectors, warp_lanes));
  geometry.segments = static_cast<int>(divide_up<int64_t>(warps, most_warps));
  geometry.warps = static_cast<int>(divide_up<int64_t>(warps, geometry.segments));
  geometry.teams = std::max(1, block_threads / (geometry.lanes * geometry.warps));
  return geometry;
}

Plan plan_forward(const Extent& extent, Access access, DType dtype, const Sink& sink, bool reduces,
                  Room room, const Gpu& gpu) {
  const bool scaled = sink.fp8 && !sink.scales.fixed;
  const int64_t row_vectors = divide_up<int64_t>(extent.width, vector_width);
  const int64_t resident_threads = int64_t{gpu.multiprocessors} * forward_threads;
  reduces = reduces || (scaled && sink.scales.per_row);
  // A batch of wide rows that cannot fill the card is bound by latency, and wants more threads.
  const bool small = extent.rows * row_vectors <= resident_threads &&
                     row_vectors > int64_t{3} * warp_lanes && row_vectors <= forward_threads;

  if (sink.rounding != dtype) access = at_most_mixed(access);
  Plan plan{.choice = choose(access, dtype)};
  const bool other_format = has_other_format(sink);
  if ((access == Access::uniform || room.lean) && !small &&
      (!other_format || room.for_other_formats))
    plan.choice.vectors = vectors_for(extent.width, dtype, room, other_format);
  const int most_threads =
      std::min(room.most_threads, most_forward_threads(access == Access::ragged, false));
  const int most_warps = (reduces ? most_threads : 256) / warp_lanes;
  Geometry& geometry = plan.geometry;
  geometry = cover(extent.width, plan.choice.vectors, most_warps, small_block);
  if (reduces) join_segments(plan, gpu, most_warps);
  if (other_format) plan.choice.codes = Codes::other;

  // The teams past the last row write the scales' padding.
  const int64_t rows = scaled ? sink.scales.padded_rows : extent.rows;
  geometry.row_blocks = divide_up<int64_t>(rows, geometry.teams);
  geometry.first_wave = resident_threads / (int64_t{geometry.lanes} * geometry.warps *
                                            geometry.teams * geometry.segments);
  return plan;
}

// About half of the bytes in flight. Much further ahead, L2 drops rows before their turn.
unsigned rows_ahead(const Extent& extent, int column_bytes, const Gpu& gpu) {
  constexpr int64_t bytes_per_multiprocessor = 32768;
  const int64_t rows =
      gpu.multiprocessors * bytes_per_multiprocessor / (extent.width * column_bytes);
  return rows < extent.rows ? static_cast<unsigned>(rows) : 0;
}

LaunchShape Plan::shape() const {
  constexpr int64_t grid_limit = 65535;
  const int64_t blocks = geometry.row_blocks * geometry.slices;
  const int64_t layers = divide_up(blocks, grid_limit);
  if (layers > grid_limit) throw std::invalid_argument("x: expected under 2^32 blocks of rows");
  return {.grid_x = static_cast<unsigned>(geometry.segments),
          .grid_y = static_cast<unsigned>(divide_up(blocks, layers)),
          .grid_z = static_cast<unsigned>(layers),
          .block_x = static_cast<unsigned>(geometry.lanes * geometry.warps),
          .block_y = static_cast<unsigned>(geometry.teams),
          .clustered = geometry.clustered};
}

Geometry summing_geometry(int64_t rows, int64_t width, int64_t totals) {
  // One full wave of an H100. The count is the same on every card, since it sets the bits.
  constexpr int multiprocessors = 132, resident_warps = backward_threads / warp_lanes;
  Geometry geometry = cover(width, general_vectors, resident_warps, backward_threads);
  if (geometry.segments <= largest_cluster) {
    const int warps = geometry.warps * geometry.segments;
    geometry.segments = power_of_two_at_least(geometry.segments);
    // One block of 9 or 10 warps would leave an SM half empty. Three blocks of 5 fill it.
    const int each = divide_up(warps, geometry.segments);
    if ((each == 9 || each == 10) && geometry.segments < largest_cluster) geometry.segments *= 2;
    geometry.warps = divide_up(warps, geometry.segments);
  }
  const int blocks = multiprocessors * (resident_warps * warp_lanes /
                                        (geometry.lanes * geometry.warps * geometry.teams));
  // A cluster lies within one group of SMs, and clusters of four leave an eighth of them unused.
  const int wave =
      geometry.segments == 4 ? blocks / 4 * 7 / 8 : blocks / std::min(geometry.segments, 2);
  geometry.row_blocks = std::min<int64_t>(divide_up<int64_t>(rows, geometry.teams), wave);
  const int64_t period = totals / std::gcd<int64_t>(totals, geometry.teams);
  geometry.row_blocks = std::max(period, geometry.row_blocks / period * period);
  return geometry;
}

int64_t partial_rows(int64_t rows, int64_t width, int64_t totals) {
  const Geometry geometry = summing_geometry(rows, width, totals);
  return totals == 1 ? geometry.row_blocks : geometry.row_blocks * geometry.teams / totals;
}

// Gradients need not be summed pairwise, so a cluster's blocks may have any number of warps.
Plan plan_summing(const Extent& extent, Access access, DType dtype, const Gpu& gpu,
                  int64_t totals) {
  Plan plan{.geometry = summing_geometry(extent.rows, extent.width, totals),
            .choice = choose(access, dtype)};
  Geometry& geometry = plan.geometry;
  geometry.first_wave = geometry.row_blocks;
  if (geometry.segments == 1) return plan;
  if (geometry.segments <= gpu.largest_cluster) {
    geometry.clustered = true;
  } else if (int64_t{geometry.warps} * geometry.segments * warp_lanes <= backward_threads) {
    geometry.warps *= std::exchange(geometry.segments, 1);
  } else {
    stream(plan);
  }
  return plan;
}

}  // namespace fusenorm::cuda
