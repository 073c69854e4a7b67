// With s = silu(gate):   y = norm(x) * s, the norm rounded to x's dtype;  or  y = norm(x * s).
//
// A team takes one slice of a row, and neighbouring blocks take the slices of the same rows.
// Backward walks rows as the norms' backward pass does.
#include "core/activations.hpp"
#include "cuda/accumulator.cuh"
#include "cuda/norm.cuh"
#include "cuda/sink.cuh"
#include "ops/gated_norm/plan.hpp"

namespace fusenorm::cuda {
namespace {

FUSENORM_DEVICE float gated(float value, float gate) {
  return value * Activations<Math>::silu(gate).value;
}

FUSENORM_DEVICE float sloped(float value, float gate) {
  return value * Activations<Math>::silu(gate).slope;
}

FUSENORM_DEVICE unsigned slice_of_block(const Geometry& geometry) {
  return block_yz() % geometry.slices;
}

FUSENORM_DEVICE Place place_of_slice(const GatedNorm& problem, const Geometry& geometry) {
  return {block_yz() / geometry.slices, slice_of_block(geometry) * problem.slice.width};
}

template <class Variant, bool kQuantized>
FUSENORM_KERNEL(Variant::most_threads)
void gated_norm_forward_kernel(FUSENORM_PARAMETER GatedNormForward problem,
                               FUSENORM_PARAMETER Geometry geometry) {
  using Floats = Values<Variant::vectors>;
  Team<Variant> team(geometry, problem.slice, place_of_slice(problem, geometry));
  const int64_t row = team.first_row();
  const auto v = load_row(team, row, [&](const Tile& tile) {
    const TileAccess<Variant> access{problem.extent, tile};
    access.prefetch(problem.gate);
    const auto x = access.start_load(problem.terms.x);
    if (!problem.gate_first) return x.unpack();
    Floats values = access.load(problem.gate);
    values.update([](float gate, float value) { return gated(value, gate); }, x.unpack());
    return values;
  });

  const float r = inverse_root(v, problem, problem.eps);
  if (problem.statistics != nullptr && team.leads() && team.has(row)) {
    *problem.saved_slice(row, slice_of_block(geometry)) = r;
  }
  const auto result = v.then([&](const Tile& tile, Floats& values) {
    const TileAccess<Variant> access{problem.extent, tile};
    values.scale(r);
    if (problem.round_before_weight) round_to<Variant>(problem.terms.x.dtype, values);
    apply_weight(problem, access, values);
    if (problem.gate_first) return;
    round_to<Variant>(problem.terms.x.dtype, values);
    values.update([](float n, float gate) { return gated(n, gate); }, access.load(problem.gate));
  });
  write_row<kQuantized>(problem.sink, team, result);
}

// The last pass reads the inputs again, from L2: they do not fit the registers beside dweight.
template <class Variant>
FUSENORM_DEVICE void store_gradients(const GatedNormBackward& problem, const Tile& tile,
                                     Factors<Variant::vectors>& state) {
  const TileAccess<Variant> access{problem.extent, tile};
  const auto pending_gate = access.load_when_unpacked(problem.gate);
  auto dgate = access.load(problem.gate_first ? problem.terms.x : problem.dy);
  const auto gate = pending_gate.unpack();
  if (problem.gate_first) {
    dgate.multiply(state.g);
    state.g.update([](float dv, float value) { return gated(dv, value); }, gate);
  } else {
    dgate.multiply(state.n);
    apply_weight(problem, access, dgate);
  }
  dgate.update([](float d, float value) { return sloped(d, value); }, gate);
  if (problem.dgate) access.store(problem.dgate, dgate);
  if (problem.dx) access.store(problem.dx, state.g);
}

template <class Variant>
FUSENORM_KERNEL(backward_threads)
void gated_norm_backward_kernel(FUSENORM_PARAMETER GatedNormBackward problem,
                                FUSENORM_PARAMETER Geometry geometry) {
  using State = Factors<Variant::vectors>;
  Team<Variant> team(geometry, problem.slice, Walk{place_of_slice(problem, geometry)});
  Accumulator<Variant> dweight(problem.sums.weight, problem.sums.pitch, team);
  team.for_each_row([&](int64_t row, int64_t next_row) {
    const float r = team.has(row) ? *problem.saved_slice(row, slice_of_block(geometry)) : 0.0F;
    const auto factors = load_row(team, row, [&](const Tile& tile) {
      const TileAccess<Variant> access{problem.extent, tile};
      const auto x = access.load_when_unpacked(problem.terms.x);
      const auto dy = access.load_when_unpacked(problem.dy);
      const auto gate = access.load_when_unpacked(problem.gate);
      if (!Variant::streamed && team.has(next_row)) {
        team.prefetch(next_row, problem.terms.x, problem.dy, problem.gate);
        prefetch_to_l2(problem.saved_slice(next_row, slice_of_block(geometry)));
      }
      auto factor = gate.unpack();
      factor.update([](float value) { return gated(1, value); });
      State state;
      state.n = x.unpack();
      if (problem.gate_first) state.n.multiply(factor);
      state.g = dy.unpack();
      if (!problem.gate_first) state.g.multiply(factor);
      state.n.scale(r);
      dweight.add(tile, state.g, state.n);
      apply_weight(problem, access, state.g);
      return state;
    });
    through_norm(factors, problem, false, r).finish([&](const Tile& tile, State& state) {
      store_gradients<Variant>(problem, tile, state);
    });
  });
  dweight.flush();
}

}  // namespace

void launch_planned(const GatedNormForward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<gated_norm::forward_is_built, having<gated_norm::with_fp8>>(
      plan, [&]<class Chosen>(Chosen) {
        using Variant = typename Chosen::Variant;
        launch(gated_norm_forward_kernel<Variant, Chosen::has(gated_norm::with_fp8)>, plan.shape(),
               device, problem, plan.geometry);
      });
}

void launch_planned(const GatedNormBackward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<gated_norm::backward_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    launch(gated_norm_backward_kernel<Variant>, plan.shape(), device, problem, plan.geometry);
  });
}

}  // namespace fusenorm::cuda
