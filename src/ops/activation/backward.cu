// Gated:  dgate = dy * up * act'(gate)  and  dup = dy * act(gate), zero where `limit` clamped.
// Scaled: the same for dy * row_scale, and  drow_scale = the sum over the row of dy * act * up.
// Else:   dx = dy * act'(x + bias)      and  dbias = sum over rows of dx.
//
// A thread has one tile of one row; with dbias it walks rows as the norms' backward pass does.
// With a scale, a warp walks along one row.
#include "core/activations.hpp"
#include "cuda/accumulator.cuh"
#include "cuda/norm.cuh"
#include "ops/activation/plan.hpp"

namespace fusenorm::cuda {
namespace {

// Stores a tile's gradients, for the dy that incoming(the loaded one) gives. Returns act * up.
template <class Variant, class Incoming>
FUSENORM_DEVICE Values<Variant::vectors> pull_back(const ActivationBackward& problem,
                                                   const TileAccess<Variant>& access,
                                                   Incoming incoming) {
  const auto pending_gate = access.start_load(problem.gate);
  const auto pending_up = access.start_load(problem.up);
  auto dy = incoming(access.load(problem.dy));  // and then y
  auto gate = pending_gate.unpack();
  auto up = pending_up.unpack();
  Activations<Math>::visit(problem.kind, [&](auto function) {
    dy.fill([&](int j, int i) {
      return Activations<Math>::to_gradients(function, problem.limit, dy.at[j][i], gate.at[j][i],
                                             up.at[j][i]);
    });
  });
  if (problem.dgate) access.store(problem.dgate, gate);
  if (problem.dup) access.store(problem.dup, up);
  return dy;
}

template <class Variant, bool kResult>
FUSENORM_KERNEL(backward_threads)
void gated_backward_kernel(FUSENORM_PARAMETER ActivationBackward problem,
                           FUSENORM_PARAMETER Geometry geometry) {
  const Team<Variant> team(geometry, problem.extent, Place{});
  const Tile tile = team.tile(team.first_row());
  const TileAccess<Variant> access{problem.extent, tile};
  const auto y = pull_back(problem, access, [](auto dy) { return dy; });
  if (kResult) access.store(problem.y, y);
}

template <class Variant>
FUSENORM_KERNEL(backward_threads)
void scaled_backward_kernel(FUSENORM_PARAMETER ActivationBackward problem,
                            FUSENORM_PARAMETER Geometry geometry) {
  using Floats = Values<Variant::vectors>;
  Team<Variant> team(geometry, problem.extent, Place{});
  const int64_t row = team.first_row();
  if (!team.has(row)) return;
  const float scale = problem.extent.at<float>(problem.row_scale, row);
  Partials<Variant::vectors> sums{};
  for (int64_t offset = 0; offset < problem.extent.width; offset += team.span()) {
    const Tile tile = team.tile(row, offset);
    const TileAccess<Variant> access{problem.extent, tile};
    if (geometry.rows_ahead != 0) {
      team.prefetch(team.tile(row + geometry.rows_ahead, offset), problem.gate, problem.up,
                    problem.dy);
    }
    Floats unscaled;
    Floats y = pull_back(problem, access, [&](Floats dy) {
      unscaled = dy;
      dy.scale(scale);
      return dy;
    });
    const auto terms = dot(unscaled, [&](int j, int i) { return y.at[j][i]; });
    FUSENORM_UNROLL
    for (int j = 0; j < Variant::vectors; ++j) sums.at[j] += terms.at[j];
    y.scale(scale);
    if (problem.y) access.store(problem.y, y);
  }
  assume(geometry.warps == 1);
  const float total = team.template reduce<Sum>({}, sums);
  if (problem.drow_scale && team.leads()) problem.extent.at<float>(problem.drow_scale, row) = total;
}

template <class Variant>
FUSENORM_KERNEL(backward_threads)
void biased_backward_kernel(FUSENORM_PARAMETER ActivationBackward problem,
                            FUSENORM_PARAMETER Geometry geometry) {
  using Floats = Values<Variant::vectors>;
  const Team<Variant> team(geometry, problem.extent, Walk{}, problem.gate, problem.dy);
  Accumulator<Variant> dbias(problem.sums.bias, problem.sums.pitch, team);
  team.for_each_row([&](int64_t row, int64_t next_row) {
    const Tile tile = team.tile(row);
    const TileAccess<Variant> access{problem.extent, tile};
    const auto pending_x = access.start_load(problem.gate);
    const auto pending_dy = access.start_load(problem.dy);
    team.prefetch(next_row, problem.gate, problem.dy);
    Floats values = pending_x.unpack();
    if (problem.bias) access.weigh(values, problem.bias, Plus{});
    Activations<Math>::visit(problem.kind, [&](auto function) {
      values.update([&](float x, float dy) { return dy * function(x).slope; }, pending_dy.unpack());
    });
    dbias.add(tile, values);
    if (problem.dgate) access.store(problem.dgate, values);
  });
  dbias.flush();
}

}  // namespace

void launch_planned(const ActivationBackward& problem, const Plan& plan,
                    const DeviceScope& device) {
  if (problem.has_options) return launch_with_options(problem, plan, device);
  with_choice<activation::backward_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    launch(Chosen::has(activation::scaled) ? scaled_backward_kernel<Variant>
           : Chosen::has(activation::gated)
               ? gated_backward_kernel<Variant, Chosen::has(activation::with_result)>
               : biased_backward_kernel<Variant>,
           plan.shape(), device, problem, plan.geometry);
  });
}

}  // namespace fusenorm::cuda
