// y[rows[t, j]] = weights[t, j] * x[t], and dweights[t, j] = x[t] . y[rows[t, j]].
//
// A plain scatter reads a token once, and writes all its rows. With FP8 or dweights a team takes
// one slot, so a token's teams run together and all but one find its row in L2. Whoever has a slot
// also zeroes the row of that number, if no expert has it.
#include "cuda/sink.cuh"
#include "ops/moe/moved.cuh"
#include "ops/moe/plan.hpp"

namespace fusenorm::cuda {
namespace {

template <class Variant>
FUSENORM_KERNEL(backward_threads)
void spread_kernel(FUSENORM_PARAMETER MoeScatter problem, FUSENORM_PARAMETER Geometry geometry) {
  constexpr int batch = Variant::uniform ? 8 : 1;
  const Team<Variant> team(geometry, problem.tokens, Place{});
  const Tile tile = team.tile(team.first_row());
  const auto x = TileAccess<Variant>{problem.tokens, tile}.start_load(problem.x);
  const int64_t total = problem.offsets.total();
  const auto store = [&](int64_t row, const Values<Variant::vectors>& values) {
    TileAccess<Variant>{problem.permuted, moved(tile, row)}.store(problem.sink.plain, values);
  };
  for (int first = 0; first < problem.choices; first += batch) {
    const Choices<batch> choices(problem, tile.row, first);
    FUSENORM_UNROLL
    for (int j = 0; j < batch; ++j) {
      Values<Variant::vectors> values = x.unpack();
      values.scale(choices.weights[j]);
      store(choices.rows[j], values);
    }
  }
  if ((tile.row - thread_y() + geometry.teams) * problem.choices <= total) return;
  for (int choice = 0; choice < problem.choices; ++choice) {
    const int64_t slot = tile.row * problem.choices + choice;
    store(slot < total ? -1 : slot, {});
  }
}

// Zeros that no compiler can tell are equal. Where both halves of a word of FP8 are the same
// conversion, CUDA 12.9's assembler fills the upper one from an unrelated register.
template <int kVectors>
FUSENORM_DEVICE Values<kVectors> distinct_zeros(float zero) {
  Values<kVectors> values;
  values.fill([&](int j, int i) { return zero * static_cast<float>(j * vector_width + i + 1); });
  return values;
}

template <class Variant, bool kQuantized>
FUSENORM_DEVICE void clear_unused_row(const MoeScatter& problem, Team<Variant>& team, int64_t total,
                                      float zero) {
  const Sink& sink = problem.sink;
  const int64_t own = team.first_row();
  if (own - thread_y() + team.geometry.teams <= total) return;  // the whole block returns
  const int64_t row = own < total ? past_every_row(problem.extent, sink) : own;
  if (!kQuantized && !sink.plain) return;
  const auto zeros = load_row(team, row, [&](const Tile&) {
    return distinct_zeros<Variant::vectors>(kQuantized && Variant::codes == Codes::fp8 ? zero : 0);
  });
  write_row<kQuantized>(sink, team, zeros);
}

// It either quantises or has dweights.
template <class Variant, bool kQuantized>
FUSENORM_KERNEL(Variant::most_threads)
void scatter_kernel(FUSENORM_PARAMETER MoeScatter problem, FUSENORM_PARAMETER Geometry geometry,
                    float zero) {
  using Floats = Values<Variant::vectors>;
  Team<Variant> team(geometry, problem.extent, Place{});
  const int64_t slot = team.first_row(), total = problem.offsets.total();
  const int64_t target = team.has(slot) ? problem.row_of(slot) : -1;
  const int64_t row = target < 0 ? past_every_row(problem.extent, problem.sink) : target;
  const float weight = problem.weights && target >= 0 ? problem.weights.read(slot) : 1.0F;
  const auto start_x = [&](Tile tile) {
    if (!Variant::streamed) tile = team.tile(slot);  // so that the load need not wait for `target`
    tile.row = problem.per_token.divide_short(static_cast<uint32_t>(slot));
    return TileAccess<Variant>{problem.tokens, tile}.start_load(problem.x);
  };

  if constexpr (!kQuantized) {
    const int64_t later = slot + geometry.rows_ahead;
    const int64_t ahead = later != slot && team.has(later) ? problem.row_of(later) : -1;
    struct Both {
      Floats x, products;
    };
    const auto both = load_row(team, row, [&](const Tile& tile) {
      const auto x = start_x(tile);
      const auto y = TileAccess<Variant>{problem.extent, tile}.start_load(problem.y);
      if (!Variant::streamed && ahead >= 0) team.prefetch(ahead, problem.y);
      Both state{x.unpack(), y.unpack()};
      state.products.multiply(state.x);
      return state;
    });
    const float dot = both.template reduce<Sum>([](const Both& state) { return state.products; });
    if (team.leads() && team.has(slot)) problem.dweights.write(slot, target < 0 ? 0 : dot);
    both.finish([&](const Tile& tile, Both& state) {
      state.x.scale(weight);
      if (problem.sink.plain)
        TileAccess<Variant>{problem.extent, tile}.store(problem.sink.plain, state.x);
    });
  } else {
    quantize_row(problem.sink, team,
                 load_row(team, row, [&](const Tile& tile) { return start_x(tile).unpack(); }));
  }
  clear_unused_row<Variant, kQuantized>(problem, team, total, zero);
}

}  // namespace

void launch_planned(const MoeScatter& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<moe::scatter_is_built, having<moe::with_fp8>>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    if constexpr (Chosen::options != 0) {
      launch(scatter_kernel<Variant, Chosen::has(moe::with_fp8)>, plan.shape(), device, problem,
             plan.geometry, 0.0F);
    } else if (problem.sink.plain) {
      launch(spread_kernel<Variant>, plan.shape(), device, problem, plan.geometry);
    }
  });
}

}  // namespace fusenorm::cuda
