// out = data * its group's scale, rounded once. A vector never straddles two groups.
#include "cuda/kernels.hpp"
#include "cuda/team.cuh"

namespace fusenorm::cuda {
namespace {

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

void launch_planned(const Dequantize& problem, const Plan& plan, const DeviceScope& device) {
  with_variant<Family{}>(plan, problem.out.dtype, [&]<class Variant>(Variant) {
    launch(problem.fp8.dtype == DType::float8_e4m3 ? dequantize_kernel<Variant, E4M3>
                                                   : dequantize_kernel<Variant, E5M2>,
           plan.shape(), device, problem, plan.geometry);
  });
}

}  // namespace fusenorm::cuda
