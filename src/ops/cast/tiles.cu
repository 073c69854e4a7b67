// FP8 casts in tiles of 128 by 128, with a scale for each tile or for each of its columns.
//
// A block takes a tile and a thread 8 by 8 elements of it, which it transposes by renaming its
// registers. A warp is 8 threads down by 4 across, so that its loads and its transposed stores both
// come in runs of 64 bytes.
#include "cuda/team.cuh"
#include "ops/cast/plan.hpp"

namespace fusenorm::cuda {
namespace {

constexpr int side = TileCast::side;
constexpr int patch = vector_width;

struct Columns {
  float largest[2][side];  // in the upper and in the lower half of the tile
  float multiplier[side];
};

// Leaves each column's multiplier in shared memory, and writes the scales.
FUSENORM_DEVICE void choose_scales(const TileCast& problem, const Values<1> (&rows)[patch], int top,
                                   int left) {
  Values<1> largest{};
  FUSENORM_UNROLL
  for (const Values<1>& row : rows) {
    largest.update([](float a, float value) { return Largest::of(a, Math::absolute(value)); }, row);
  }
  if (problem.per_column) {
    largest.update([](float a) { return butterfly<Largest, 4>(a, warp_lanes); });
  } else {
    const float warp = butterfly<Largest>(pairwise<Largest, patch>(largest.at[0]), warp_lanes);
    largest.update([&](float) { return warp; });
  }
  Columns& columns = shared<Columns>();
  if (top % (side / 2) == 0) {
    FUSENORM_UNROLL
    for (int i = 0; i < patch; ++i) columns.largest[top / (side / 2)][left + i] = largest.at[0][i];
  }
  sync_block();

  const int column = thread_x();
  if (column < side) {
    float amax = 0;
    const int first = problem.per_column ? column : 0;
    for (int at = first; at < (problem.per_column ? column + 1 : side); at += warp_lanes) {
      amax = Largest::of(amax, Largest::of(columns.largest[0][at], columns.largest[1][at]));
    }
    const GroupScale chosen = choose_scale(amax, problem.scales);
    columns.multiplier[column] = chosen.multiplier;
    const int64_t group = problem.per_column ? int64_t{block_x()} * side + column : block_x();
    if (column == first && group < problem.scales.groups) {
      problem.scales.write(block_yz(), group, chosen.scale);
    }
  }
  sync_block();
}

template <class Variant>
FUSENORM_KERNEL(2 * casts::tile_threads)  // which caps the registers so that two blocks fit
void tile_cast_kernel(FUSENORM_PARAMETER TileCast problem) {
  wait_for_previous_kernel();
  if (block_yz() >= problem.scales.rows) return;
  const int lane = thread_x() % warp_lanes, warp = thread_x() / warp_lanes;
  const int top = (warp / 4 * 8 + lane / 4) * patch, left = (warp % 4 * 4 + lane % 4) * patch;
  const int64_t first_row = int64_t{block_yz()} * side + top;
  const int64_t first_column = int64_t{block_x()} * side + left;
  const int columns =
      static_cast<int>(smaller<int64_t>(problem.matrix.width - first_column, patch));
  const auto tile = [&](int row) {
    return Tile{first_row + row, first_column, 0,
                first_row + row < problem.matrix.rows ? columns : 0, true};
  };
  const auto start_load = [&](int row) {
    return TileAccess<Variant>{problem.matrix, tile(row)}.start_load(problem.x);
  };

  decltype(start_load(0)) pending[patch];
  Values<1> rows[patch];
  FUSENORM_UNROLL
  for (int row = 0; row < patch; ++row) pending[row] = start_load(row);
  FUSENORM_UNROLL
  for (int row = 0; row < patch; ++row) rows[row] = pending[row].unpack();
  choose_scales(problem, rows, top, left);

  const float* multiplier = shared<Columns>().multiplier + left;
  FUSENORM_UNROLL
  for (int row = 0; row < patch; ++row) {
    FUSENORM_UNROLL
    for (int i = 0; i < patch; ++i) rows[row].at[0][i] *= multiplier[i];
    if (problem.data) store_as<Variant, E4M3>(problem.matrix, problem.data, tile(row), rows[row]);
  }
  if (!problem.transposed) return;
  FUSENORM_UNROLL
  for (int i = 0; i < patch; ++i) {
    Values<1> column;
    FUSENORM_UNROLL
    for (int row = 0; row < patch; ++row) column.at[0][row] = rows[row].at[0][i];
    const Tile place{first_column + i, first_row, 0, i < columns ? patch : 0, true};
    store_as<cuda::Variant<void, 1>, E4M3>(Extent{}, problem.transposed, place, column);
  }
}

}  // namespace

void launch_planned(const TileCast& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<casts::tile_cast_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    launch(tile_cast_kernel<Variant>, plan.shape(), device, problem);
  });
}

}  // namespace fusenorm::cuda
