// y = ((v - mean) * r * (weight + offset) + bias + shift) * out_scale, where v = x + x2 + residual
// and r = 1 / sqrt(mean((v - mean)^2) + eps). docs/numerics.md has the rounding points.
//
// One team a row. Each thread holds its vectors of the row in registers from load to store.
#include "cuda/norm.cuh"
#include "cuda/sink.cuh"
#include "ops/norm/plan.hpp"
#include "ops/norm/small_batch.cuh"
#include "ops/norm/terms.cuh"

namespace fusenorm::cuda {
namespace {

template <class Variant, bool kResidual, bool kQuantized>
FUSENORM_DEVICE void normalise(const NormForward& problem, const Geometry& geometry) {
  using Floats = Values<Variant::vectors>;
  // Where the registers have room, the weight is loaded alongside x.
  constexpr bool weight_first = Variant::usual && Variant::vectors < 3;
  constexpr bool latency_bound = Variant::uniform && Variant::vectors < 3;
  Team<Variant> team(geometry, problem.extent, Place{}, problem.terms.x,
                     kResidual ? problem.terms.residual : Stream{},
                     latency_bound ? problem.weight : Stream{},
                     latency_bound && Variant::form != Form::rms ? problem.bias : Stream{});
  const int64_t row = team.first_row();

  [[maybe_unused]] std::conditional_t<
      weight_first, Packed<typename Variant::Type, Variant::vectors>, int> early_weight;
  const auto combined = load_row(team, row, [&](const Tile& tile) {
    const TileAccess<Variant> access{problem.extent, tile};
    const Floats sum = combine<Variant, kResidual>(problem.terms, access, [&] {
      if constexpr (weight_first) early_weight = access.start_weight(problem.weight);
      if constexpr (!Variant::usual) access.prefetch(problem.shift);
      // Memory would idle while this block reduces, so it calls for a later block's row.
      if (!Variant::streamed && geometry.rows_ahead != 0) {
        team.prefetch(row + geometry.rows_ahead, problem.terms.x,
                      kResidual ? problem.terms.residual : Stream{});
      }
    });
    if ((kResidual || !Variant::uniform) && problem.new_residual && tile.last_pass) {
      access.store(problem.new_residual, sum);
    }
    return sum;
  });

  if (!kQuantized && Variant::rarely(!problem.sink.plain)) return;  // the sum alone was wanted

  const auto saves = [&] { return problem.statistics != nullptr && team.leads() && team.has(row); };
  // No plan asks for four vectors, FP8 and a mean together: see `quantizes_four`.
  const bool centres = Variant::centres(problem) && !(kQuantized && Variant::vectors == 4);
  float mean = 0;
  if (centres) {
    mean = combined.template reduce<Sum>([](const Floats& v) { return v; }) / problem.divisor;
    if (saves()) problem.saved(row)[1] = mean;
  }
  const auto centred = combined.then([&](const Tile&, Floats& values) {
    if (centres) values.update([&](float value) { return value - mean; });
  });
  const float r = inverse_root(centred, problem, problem.eps);
  // Any earlier, and the next kernel's first instructions would delay our few.
  if (Variant::small_batch) let_next_kernel_start();
  constexpr bool saves_last = Variant::form == Form::rms && !kQuantized;  // off the critical path
  if (!saves_last && saves()) problem.saved(row)[0] = r;

  const auto result = centred.then([&](const Tile& tile, Floats& values) {
    const TileAccess<Variant> access{problem.extent, tile};
    values.scale(r);
    if (problem.round_before_weight) round_to<Variant>(problem.terms.x.dtype, values);
    if constexpr (weight_first) {
      values.update(TimesWeight{problem.weight_offset}, early_weight.unpack());
    } else if (kQuantized && !Variant::rarely(!problem.weight || problem.weight_offset != 0)) {
      // With FP8 output, instructions run out before bandwidth does: this saves one an element.
      access.weigh(values, problem.weight, Times{});
    } else if (!Variant::rarely(!problem.weight)) {
      access.weigh(values, problem.weight, TimesWeight{problem.weight_offset});
    }
    if (Variant::form != Form::rms && problem.bias) access.weigh(values, problem.bias, Plus{});
    if (Variant::rarely(static_cast<bool>(problem.shift))) {
      access.weigh(values, row_start<Variant>(problem.extent, problem.shift, tile.row),
                   problem.shift, Plus{});
    }
    if (Variant::rarely(problem.out_scale != 1)) values.scale(problem.out_scale);
  });
  write_row<kQuantized>(problem.sink, team, result);
  if (saves_last && saves()) problem.statistics[row] = r;
}

template <class Variant, bool kResidual, bool kQuantized>
FUSENORM_KERNEL(Variant::most_threads)
void norm_forward_kernel(FUSENORM_PARAMETER NormForward problem,
                         FUSENORM_PARAMETER Geometry geometry) {
  normalise<Variant, kResidual, kQuantized>(problem, geometry);
}

// A branch among the loads would put the weight's off until x has come, so none is left there.
template <class Type, bool kResidual, bool kQuantized, bool kRoundSum>
FUSENORM_KERNEL(norm::small_batch_threads)
void small_batch_kernel(FUSENORM_PARAMETER SmallBatch call) {
  NormForward problem = call.unpack<kQuantized>();
  problem.terms.round_sum = kRoundSum;
  const Geometry geometry{.warps = static_cast<int>(threads_x() / warp_lanes)};
  assume(!kResidual || problem.new_residual.data != nullptr);
  assume(block_x() == 0);
  assume(thread_y() == 0);
  assume(geometry.warps != 1);
  normalise<SmallBatchVariant<Type>, kResidual, kQuantized>(problem, geometry);
}

}  // namespace

void launch_planned(const NormForward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<norm::forward_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    constexpr bool residual = Chosen::has(norm::with_residual), fp8 = Chosen::has(norm::with_fp8);
    if constexpr (Chosen::has(norm::small_batch)) {
      launch(
          small_batch_kernel<typename Variant::Type, residual, fp8, Chosen::has(norm::rounds_sum)>,
          plan.shape(), device, SmallBatch::of(problem));
    } else {
      launch(norm_forward_kernel<Variant, residual, fp8>, plan.shape(), device, problem,
             plan.geometry);
    }
  });
}

}  // namespace fusenorm::cuda
