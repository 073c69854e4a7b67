#include "cuda/plan.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/classify.hpp"

namespace fusenorm::cuda {
namespace {

constexpr int small_block = 128;  // threads; narrow rows are packed into blocks of this size

int power_of_two_at_least(int64_t value) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(value)));
}

// The smallest team that covers a row, with at most `most_warps` in a block.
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

// For a row that is too wide for a cluster, or a card without them: one block walks it.
void stream(Plan& plan) {
  plan.geometry.segments = 1;
  plan.geometry.warps = most_forward_threads(false, true) / warp_lanes;
  plan.streamed = true;
  plan.access = at_most_mixed(plan.access);
  plan.vectors = general_vectors;
}

// Lets a row that spans several blocks be reduced. The pieces must be aligned powers of two, as the
// pairwise sum's are.
void join_segments(Plan& plan, const Gpu& gpu, int most_warps) {
  Geometry& geometry = plan.geometry;
  if (geometry.segments == 1) return;
  if (!gpu.hopper || geometry.segments > largest_cluster) return stream(plan);
  // With two blocks on an SM, one loads while the other waits for its cluster.
  const int split = most_warps == warp_lanes && 2 * geometry.segments <= largest_cluster ? 2 : 1;
  geometry.warps = most_warps / split;
  geometry.segments = power_of_two_at_least(geometry.segments) * split;
  geometry.clustered = true;
}

// What a forward kernel is built for, and what its other inputs leave room for.
struct Room {
  int streams = 0;  // see `is_built`
  int most_vectors = 4;
};

// The count with the fewest instructions. Empty places cost as much as full ones, and a thread's
// fixed work about two vectors more.
int vectors_for(int64_t width, DType dtype, Room room) {
  const auto cost = [&](int vectors) {
    const Geometry team = cover(width, vectors, warp_lanes, small_block);
    return int64_t{team.lanes} * team.warps * team.segments * (vectors + 2);
  };
  const int64_t runs = divide_up<int64_t>(width, int64_t{warp_lanes} * vector_width);
  int best = general_vectors;
  for (int vectors = best + 1; vectors <= room.most_vectors; ++vectors) {
    // Team::reduce has 32 slots for a team of three; one of four fills whole warps.
    const bool suits = vectors == 3 ? runs <= 30 : runs > 2;
    if (suits && is_built(vectors, room.streams, size_of(dtype)) && cost(vectors) <= cost(best))
      best = vectors;
  }
  return best;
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

  Plan plan{.access = access == Access::uniform && sink.rounding != dtype ? Access::mixed : access};
  if (plan.access == Access::uniform && !small)
    plan.vectors = vectors_for(extent.width, dtype, room);
  const int most_warps =
      (reduces ? most_forward_threads(access == Access::ragged, false) : 256) / warp_lanes;
  Geometry& geometry = plan.geometry;
  geometry = cover(extent.width, plan.vectors, most_warps, small_block);
  if (reduces) join_segments(plan, gpu, most_warps);

  // The teams past the last row write the scales' padding.
  const int64_t rows = scaled ? sink.scales.padded_rows : extent.rows;
  geometry.row_blocks = divide_up<int64_t>(rows, geometry.teams);
  geometry.first_wave = resident_threads / (int64_t{geometry.lanes} * geometry.warps *
                                            geometry.teams * geometry.segments);
  return plan;
}

// A block of several warps for each row, and few enough that they all start at once.
bool is_small_batch(const Extent& extent, const Gpu& gpu) {
  const int64_t threads = divide_up<int64_t>(extent.width, int64_t{general_vectors} * vector_width);
  return threads > warp_lanes && threads <= small_batch_threads &&
         extent.rows * std::max<int64_t>(threads, forward_threads / 4) <=
             int64_t{gpu.multiprocessors} * forward_threads;
}

Plan plan_small_batch(const NormForward& problem) {
  Geometry geometry = cover(problem.extent.width, general_vectors, warp_lanes, 0);
  geometry.row_blocks = std::max(problem.extent.rows, problem.sink.scales.padded_rows);
  return {.geometry = geometry, .access = Access::uniform, .form = Form::rms, .small_batch = true};
}

// About half of the bytes in flight. Much further ahead, L2 drops rows before their turn.
unsigned rows_ahead(const NormForward& problem, const Gpu& gpu) {
  constexpr int64_t bytes_per_multiprocessor = 32768;
  const Terms& terms = problem.terms;
  const int column_bytes =
      size_of(terms.x.dtype) + (terms.residual ? size_of(terms.residual.dtype) : 0);
  const int64_t rows =
      gpu.multiprocessors * bytes_per_multiprocessor / (problem.extent.width * column_bytes);
  return rows < problem.extent.rows ? static_cast<unsigned>(rows) : 0;
}

// A block for each few heads of q, and then of k.
Plan plan_heads(const RopeProblem& problem, bool reduces, const Gpu& gpu) {
  const DType dtype = problem.sides[0].terms.x.dtype;
  const Access access = access_for(problem);
  // Planned as ragged, the general kernels get the smaller blocks that they are built for.
  Plan plan = plan_forward(problem.extent, access == Access::uniform ? access : Access::ragged,
                           dtype, {.rounding = dtype}, reduces, {}, gpu);
  plan.access = plan.streamed ? at_most_mixed(access) : access;
  plan.geometry.row_blocks = 0;
  for (const RopeSide& side : problem.sides) {
    plan.geometry.row_blocks += divide_up<int64_t>(side.extent.rows, plan.geometry.teams);
  }
  plan.geometry.row_blocks = std::max<int64_t>(plan.geometry.row_blocks, 1);
  return plan;
}

Plan in_slices(Plan plan, const GatedNorm& problem) {
  if (problem.slices >= short_limit)
    throw std::invalid_argument("group: expected under 2^31 slices");
  plan.geometry.slices = problem.slices;
  return plan;
}

// Gradients need not be summed pairwise, so a cluster's blocks may have any number of warps.
Plan plan_summing(const Extent& extent, Access access, const Gpu& gpu) {
  Plan plan{.geometry = summing_geometry(extent.rows, extent.width), .access = access};
  Geometry& geometry = plan.geometry;
  geometry.first_wave = geometry.row_blocks;
  if (geometry.segments == 1) return plan;
  if (gpu.hopper && geometry.segments <= largest_cluster) {
    geometry.clustered = true;
  } else if (int64_t{geometry.warps} * geometry.segments * warp_lanes <= backward_threads) {
    geometry.warps *= std::exchange(geometry.segments, 1);
  } else {
    stream(plan);
  }
  return plan;
}

}  // namespace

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

Geometry summing_geometry(int64_t rows, int64_t width) {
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
  return geometry;
}

Plan plan_for(const NormForward& problem, const Gpu& gpu) {
  const auto& [x, x2, residual, x_scale, round_sum] = problem.terms;
  const Sink& sink = problem.sink;
  const Streams rows{&x, &x2, &residual, &problem.new_residual, &sink.plain};
  const Streams others{&problem.weight, &problem.bias, &sink.fp8};
  const Access access = access_for(problem.extent, x.dtype, rows, others);
  const bool normalises = sink.plain || sink.fp8;
  const bool usual_sink = normalises && is_usual(sink) && sink.rounding == x.dtype &&
                          (!sink.fp8 || (problem.weight_offset == 0 && access == Access::uniform));
  const Form form =
      usual_sink ? form_of(problem, static_cast<bool>(problem.bias), rows, others) : Form::any;
  const bool wide_weight = is_wider(problem.weight, x.dtype) || is_wider(problem.bias, x.dtype);

  const bool lean = form == Form::rms && access == Access::uniform && size_of(x.dtype) == 2 &&
                    !wide_weight && problem.statistics == nullptr &&
                    (!residual || problem.new_residual);
  if (lean && is_small_batch(problem.extent, gpu)) return plan_small_batch(problem);

  const bool crowded = (wide_weight && !takes_wide_weight(form, 4)) ||
                       (sink.fp8 && (problem.centred || !quantizes_four(form, size_of(x.dtype))));
  Plan plan = plan_forward(problem.extent, x2 ? at_most_mixed(access) : access, x.dtype, sink,
                           normalises, {residual ? 2 : 1, crowded ? 3 : 4}, gpu);
  if (!plan.streamed && (!wide_weight || takes_wide_weight(form, plan.vectors))) plan.form = form;
  plan.geometry.rows_ahead = rows_ahead(problem, gpu);
  return plan;
}

Plan plan_for(const NormBackward& problem, const Gpu& gpu) {
  const auto& [x, x2, residual, x_scale, round_sum] = problem.terms;
  const Streams rows{
      &x, &x2, &residual, &problem.dy, &problem.dnew_residual, &problem.dx, &problem.dresidual};
  const Access access = access_for(problem.extent, x.dtype, rows, {&problem.weight});
  Plan plan = plan_summing(problem.extent, residual ? at_most_mixed(access) : access, gpu);
  if (!plan.streamed && !residual && problem.dx && problem.dx_scale == 1 && !problem.dresidual) {
    plan.form = form_of(problem, static_cast<bool>(problem.sums.bias.total), rows, {});
  }
  return plan;
}

Plan plan_for(const RopeForward& problem, const Gpu& gpu) {
  return plan_heads(problem, problem.normalised, gpu);
}

Plan plan_for(const RopeBackward& problem, const Gpu& gpu) {
  if (!problem.normalised) return plan_heads(problem, false, gpu);
  return plan_summing(problem.extent, access_for(problem), gpu);
}

Plan plan_for(const GatedNormForward& problem, const Gpu& gpu) {
  const Stream& x = problem.terms.x;
  const Access access = access_for(problem, {&x, &problem.gate, &problem.sink.plain},
                                   {&problem.weight, &problem.sink.fp8});
  return in_slices(plan_forward(problem.slice, access, x.dtype, problem.sink, true, {}, gpu),
                   problem);
}

Plan plan_for(const GatedNormBackward& problem, const Gpu& gpu) {
  const Access access = access_for(
      problem, {&problem.terms.x, &problem.gate, &problem.dy, &problem.dx, &problem.dgate},
      {&problem.weight});
  Plan plan = plan_summing(problem.slice, access, gpu);
  plan.geometry.row_blocks = problem.sums.partial_rows;  // the workspace is sized for whole rows
  return in_slices(plan, problem);
}

Plan plan_for(const ActivationForward& problem, const Gpu& gpu) {
  const DType dtype = problem.gate.dtype;
  const Access access =
      access_for(problem.extent, dtype, {&problem.gate, &problem.up, &problem.sink.plain},
                 {&problem.bias, &problem.sink.fp8});
  return plan_forward(problem.extent, access, dtype, problem.sink, false,
                      {.streams = problem.activated ? 0 : 1}, gpu);
}

Plan plan_for(const ActivationBackward& problem, const Gpu& /*gpu*/) {
  const Extent& extent = problem.extent;
  Plan plan{.access =
                access_for(extent, problem.gate.dtype,
                           {&problem.gate, &problem.up, &problem.dy, &problem.dgate, &problem.dup},
                           {&problem.bias})};
  if (problem.sums.bias.total) {
    plan.geometry = summing_geometry(extent.rows, extent.width);
  } else {
    plan.geometry = cover(extent.width, plan.vectors, small_block / warp_lanes, small_block);
    plan.geometry.row_blocks = divide_up<int64_t>(extent.rows, plan.geometry.teams);
  }
  return plan;
}

Plan plan_for(const Dequantize& problem, const Gpu& gpu) {
  const DType dtype = problem.out.dtype;
  const Access access = access_for(problem.extent, dtype, {&problem.out}, {&problem.fp8});
  return plan_forward(problem.extent, at_most_mixed(access), dtype, {}, false, {}, gpu);
}

Plan plan_for(const TileCast& problem, const Gpu& /*gpu*/) {
  return {.geometry = {.warps = tile_threads / warp_lanes,
                       .segments = static_cast<int>(problem.tiles_across),
                       .row_blocks = problem.scales.rows},
          .access = access_for(problem.matrix, problem.x.dtype, {&problem.x}, {&problem.data})};
}

}  // namespace fusenorm::cuda
