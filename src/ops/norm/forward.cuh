// y = ((v - mean) * r * (weight + offset) + bias + shift) * out_scale, where v = x + x2 + residual
// and r = 1 / sqrt(mean((v - mean)^2) + eps). docs/numerics.md has the rounding points.
//
// One team a row. Each thread holds its vectors of the row in registers from load to store.
// A modulated problem also has a gate before the residual, and 1 + scale before the shift.
#pragma once

#include "cuda/norm.cuh"
#include "cuda/sink.cuh"
#include "ops/norm/problem.hpp"
#include "ops/norm/terms.cuh"

namespace fusenorm::cuda {

template <class Variant, bool kResidual, bool kQuantized, class Problem>
FUSENORM_DEVICE void normalise(const Problem& problem, const Geometry& geometry) {
  using Floats = Values<Variant::vectors>;
  constexpr bool modulated = !std::is_same_v<Problem, NormForward>;
  constexpr bool affine = !(modulated && Variant::usual);  // may have a weight and a bias
  // Where the registers have room, the weight is loaded alongside x.
  constexpr bool weight_first = affine && Variant::usual && Variant::vectors < 3;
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
    const auto meanwhile = [&] {
      if constexpr (weight_first) early_weight = access.start_weight(problem.weight);
      if constexpr (modulated) {
        // A row that many teams share is in L2 already.
        if (problem.scale.row_stride != 0) access.prefetch(problem.scale);
        if (problem.shift.row_stride != 0) access.prefetch(problem.shift);
      } else if constexpr (!Variant::usual) {
        access.prefetch(problem.shift);
      }
      // Memory would idle while this block reduces, so it calls for a later block's row.
      if (Variant::streamed || geometry.rows_ahead == 0) return;
      if constexpr (Variant::lean) {
        team.prefetch_for_block(problem.terms.x);
      } else {
        team.prefetch(row + geometry.rows_ahead, problem.terms.x,
                      kResidual ? problem.terms.residual : Stream{});
      }
    };
    Floats sum = combine<Variant, kResidual>(problem.terms, access, meanwhile, [&](Floats& x) {
      if constexpr (modulated) weigh_by_row(access, x, problem.gate, Times{});
    });
    // To save registers, the compiler would unpack x again for each pass.
    if (Variant::lean) sum.update([](float value) { return pinned(value); });
    if ((kResidual || !Variant::uniform) && problem.new_residual && tile.last_pass) {
      access.store(problem.new_residual, sum);
    }
    return sum;
  });

  if (!kQuantized && Variant::rarely(!problem.sink.plain)) return;  // the sum alone was wanted

  const auto saves = [&] { return problem.statistics != nullptr && team.leads() && team.has(row); };
  // Only a usual call has four vectors, FP8 and a mean together: see `quantizes_four`.
  const bool centres =
      Variant::centres(problem) && (Variant::usual || !kQuantized || Variant::vectors < 4);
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
    // With FP8 output, instructions run out before bandwidth does, so no offset is added.
    if constexpr (weight_first && kQuantized) {
      values.multiply(early_weight.unpack());
    } else if constexpr (weight_first) {
      values.update(TimesWeight{problem.weight_offset}, early_weight.unpack());
    } else if (affine && kQuantized &&
               !Variant::rarely(!problem.weight || problem.weight_offset != 0)) {
      access.weigh(values, problem.weight, Times{});
    } else if (affine && !Variant::rarely(!problem.weight)) {
      access.weigh(values, problem.weight, TimesWeight{problem.weight_offset});
    }
    if (affine && Variant::form != Form::rms && problem.bias)
      access.weigh(values, problem.bias, Plus{});
    if constexpr (modulated) weigh_by_row(access, values, problem.scale, TimesWeight{1});
    if constexpr (modulated || !Variant::usual) weigh_by_row(access, values, problem.shift, Plus{});
    if (Variant::rarely(problem.out_scale != 1)) values.scale(problem.out_scale);
  });
  write_row<kQuantized>(problem.sink, team, result);
  if (saves_last && saves()) problem.statistics[row] = r;
}

}  // namespace fusenorm::cuda
