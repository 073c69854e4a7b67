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
    const auto pending = TileAccess<Variant>{problem.extent, tile}.start_load(problem.x);
    if (Variant::uniform && Variant::codes != Codes::fp8 && geometry.rows_ahead != 0)
      team.prefetch(tile.row + geometry.rows_ahead, problem.x);
    return pending.unpack();
  });
  quantize_row(problem.sink, team, x);
}

template <class Variant>
FUSENORM_DEVICE Values<Variant::vectors> load_fp4(const char* row, const Stream& stream,
                                                  const Tile& tile) {
  Values<Variant::vectors> values;
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    const char* source = row + (tile.column + j * tile.step) / 2 * stream.column_stride;
    uint32_t word = 0;
    if constexpr (Variant::ragged) {
      for (int i = 0; i < 4 && tile.holds(j); ++i)
        word |= uint32_t{static_cast<uint8_t>(source[i * stream.column_stride])} << 8 * i;
    } else if (tile.holds(j)) {
      word = *reinterpret_cast<const uint32_t*>(source);
    }
    FUSENORM_UNROLL
    for (int i = 0; i < vector_width; ++i)
      values.at[j][i] = decode<E2M1, float>(word >> 4 * i & 15);
  }
  return values;
}

template <class Variant, class Type>
FUSENORM_KERNEL(Variant::most_threads)
void dequantize_kernel(FUSENORM_PARAMETER Dequantize problem,
                       FUSENORM_PARAMETER Geometry geometry) {
  const Team<Variant> team(geometry, problem.extent, Place{});
  const Tile tile = team.tile(team.first_row());
  const char* row = problem.extent.row_start(problem.fp8, tile.row);
  constexpr bool fp4 = std::is_same_v<Type, E2M1>;
  const auto packed = [&] {
    if constexpr (fp4) {
      return load_fp4<Variant>(row, problem.fp8, tile);
    } else {
      return fetch<Variant, Type>(row, problem.fp8, tile);
    }
  }();
  Values<Variant::vectors> scales;
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    const int64_t group = (tile.column + j * tile.step) >> problem.scales.group_shift;
    const float scale = !tile.holds(j) ? 0.0F
                        : fp4          ? problem.scales.read_any(tile.row, group)
                                       : problem.scales.read(tile.row, group);
    FUSENORM_UNROLL
    for (float& copy : scales.at[j]) copy = scale;
  }
  auto values = packed.unpack();
  values.multiply(scales);
  if constexpr (fp4) values.scale(problem.scales.overall());
  TileAccess<Variant>{problem.extent, tile}.store(problem.out, values);
}

}  // namespace

void launch_planned(const Quantize& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<casts::quantize_is_built, always>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    launch(quantize_kernel<Variant>, plan.shape(), device, problem, plan.geometry);
  });
}

void launch_planned(const Dequantize& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<casts::dequantize_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    using Type = std::tuple_element_t<Chosen::options, std::tuple<E4M3, E5M2, Int8, E2M1>>;
    launch(dequantize_kernel<Variant, Type>, plan.shape(), device, problem, plan.geometry);
  });
}

}  // namespace fusenorm::cuda
