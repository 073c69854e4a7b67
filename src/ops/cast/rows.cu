// To FP8, which is the sink with nothing before it; and back: data * its group's scale, rounded
// once.
//
// Blocks take independent segments of a row, unless one scale a row makes them a team. A vector
// never straddles two groups.
#include "cuda/sink.cuh"
#include "ops/cast/plan.hpp"

namespace fusenorm::cuda {
namespace {

template <class Variant>
FUSENORM_KERNEL(Variant::most_threads)
void quantize_kernel(FUSENORM_PARAMETER Quantize problem, FUSENORM_PARAMETER Geometry geometry) {
  Team<Variant> team(geometry, problem.extent, Place{}, problem.x);
  const auto x = load_row(team, team.first_row(), [&](const Tile& tile) {
    return TileAccess<Variant>{problem.extent, tile}.load(problem.x);
  });
  quantize_row(problem.sink, team, x);
}

template <class Variant, class Format>
FUSENORM_KERNEL(Variant::most_threads)
void dequantize_kernel(FUSENORM_PARAMETER Dequantize problem,
                       FUSENORM_PARAMETER Geometry geometry) {
  const Team<Variant> team(geometry, problem.extent, Place{});
  const Tile tile = team.tile(team.first_row());
  const char* row = problem.extent.row_start(problem.fp8, tile.row);
  const auto packed = fetch<Variant, Format>(row, problem.fp8, tile);
  Values<Variant::vectors> scales;
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    const int64_t group = (tile.column + j * tile.step) >> problem.scales.group_shift;
    const float scale = tile.holds(j) ? problem.scales.read(tile.row, group) : 0.0F;
    FUSENORM_UNROLL
    for (float& copy : scales.at[j]) copy = scale;
  }
  auto values = packed.unpack();
  values.multiply(scales);
  TileAccess<Variant>{problem.extent, tile}.store(problem.out, values);
}

}  // namespace

void launch_planned(const Quantize& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<casts::quantize_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    launch(quantize_kernel<Variant>, plan.shape(), device, problem, plan.geometry);
  });
}

void launch_planned(const Dequantize& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<casts::dequantize_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    using Format = std::conditional_t<Chosen::has(casts::from_e5m2), E5M2, E4M3>;
    launch(dequantize_kernel<Variant, Format>, plan.shape(), device, problem, plan.geometry);
  });
}

}  // namespace fusenorm::cuda
