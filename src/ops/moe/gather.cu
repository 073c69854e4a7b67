// The kernels that read rows through an index:
//
//   out[t] = the sum of weights[t, j] * y[rows[t, j]]        y[r] += bias[the expert of r]
//
// A thread has one tile of one result.
#include "cuda/team.cuh"
#include "ops/moe/moved.cuh"
#include "ops/moe/plan.hpp"

namespace fusenorm::cuda {
namespace {

template <class Variant>
FUSENORM_KERNEL(backward_threads)
void combine_kernel(FUSENORM_PARAMETER MoeCombine problem, FUSENORM_PARAMETER Geometry geometry) {
  constexpr int batch = !Variant::uniform ? 1 : 8 / Variant::element_size;  // rows in flight
  const Team<Variant> team(geometry, problem.extent, Place{});
  const Tile tile = team.tile(team.first_row());
  Values<Variant::vectors> sum{};
  for (int first = 0; first < problem.choices; first += batch) {
    const auto [rows, weights] = Choices<batch>(problem, tile.row, first);
    decltype(TileAccess<Variant>{problem.permuted, tile}.start_load(problem.y)) pending[batch];
    FUSENORM_UNROLL
    for (int j = 0; j < batch; ++j)
      pending[j] =
          TileAccess<Variant>{problem.permuted, moved(tile, rows[j])}.start_load(problem.y);
    // A skipped choice adds 0, which changes no sum that starts from 0.
    FUSENORM_UNROLL
    for (int j = 0; j < batch; ++j) {
      const float weight = rows[j] < 0 ? 0.0F : weights[j];
      sum.update([&](float total, float y) { return total + weight * y; }, pending[j].unpack());
    }
  }
  TileAccess<Variant>{problem.extent, tile}.store(problem.out, sum);
}

template <class Variant>
FUSENORM_KERNEL(backward_threads)
void bias_kernel(FUSENORM_PARAMETER MoeBias problem, FUSENORM_PARAMETER Geometry geometry) {
  const Team<Variant> team(geometry, problem.extent, Place{});
  const Tile tile = team.tile(team.first_row());
  const bool used = tile.row < problem.offsets.total();
  Values<Variant::vectors> values{};
  if (problem.bias) {
    const auto y =
        TileAccess<Variant>{problem.extent, moved(tile, used ? tile.row : -1)}.start_load(
            problem.y);
    const int expert = used ? problem.offsets.expert_of(tile.row) : -1;
    values = TileAccess<Variant>{Extent{}, moved(tile, expert)}.load(problem.bias);
    values.add(y.unpack());
  }
  const Tile written = moved(tile, problem.bias || !used ? tile.row : -1);
  TileAccess<Variant>{problem.extent, written}.store(problem.y, values);
}

}  // namespace

void launch_planned(const MoeCombine& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<moe::rows_are_built>(plan, [&]<class Chosen>(Chosen) {
    launch(combine_kernel<typename Chosen::Variant>, plan.shape(), device, problem, plan.geometry);
  });
}

void launch_planned(const MoeBias& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<moe::rows_are_built>(plan, [&]<class Chosen>(Chosen) {
    launch(bias_kernel<typename Chosen::Variant>, plan.shape(), device, problem, plan.geometry);
  });
}

}  // namespace fusenorm::cuda
