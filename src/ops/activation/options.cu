// The gated activations with any of their rarer options, which the other kernels then need not test
// for:  y = act(min(gate, limit)) * (clamp(up, limit) + up_offset).
//
// A thread has one tile of a row. With `counts`, one wave of blocks shares the used rows equally,
// so that neither the unused ones nor uneven experts cost anything.
#include "core/activations.hpp"
#include "cuda/sink.cuh"
#include "ops/activation/plan.hpp"

namespace fusenorm::cuda {
namespace {

using Functions = Activations<Math>;

template <int kVectors>
struct Halves {
  Values<kVectors> gate, up;
};

// In 16 bits, an interleaved gate and up move together as one 32-bit element.
template <class Variant>
constexpr bool can_pair = Variant::uniform && Variant::element_size == 2;

template <class Variant>
FUSENORM_DEVICE Halves<Variant::vectors> load_halves(const ActivationProblem& problem,
                                                     const Tile& tile) {
  if constexpr (can_pair<Variant>) {
    if (problem.interleaved) {
      const char* row = row_start<Variant>(problem.extent, problem.gate, tile.row);
      const auto pairs = fetch<Variant, Float32>(row, problem.gate, tile);
      Halves<Variant::vectors> halves;
      FUSENORM_UNROLL
      for (int j = 0; j < Variant::vectors; ++j) {
        Packed<typename Variant::Type, 2> packed;
        FUSENORM_UNROLL
        for (int i = 0; i < vector_width; ++i) packed.words[i / 4][i % 4] = pairs.words[j][i];
        const Values<2> both = packed.unpack();
        FUSENORM_UNROLL
        for (int i = 0; i < vector_width; ++i) {
          halves.gate.at[j][i] = both.at[i / 4][i % 4 * 2];
          halves.up.at[j][i] = both.at[i / 4][i % 4 * 2 + 1];
        }
      }
      return halves;
    }
  }
  const TileAccess<Variant> access{problem.extent, tile};
  const auto gate = access.start_load(problem.gate);
  const auto up = access.start_load(problem.up);
  return {gate.unpack(), up.unpack()};
}

template <class Variant>
FUSENORM_DEVICE void prefetch_halves(const ActivationProblem& problem, const Team<Variant>& team,
                                     int64_t row) {
  if constexpr (can_pair<Variant>) {
    using Pairs = cuda::Variant<Float32, Variant::vectors>;
    if (problem.interleaved)
      return TileAccess<Pairs>{problem.extent, team.tile(row)}.prefetch(problem.gate);
  }
  team.prefetch(row, problem.gate, problem.up);
}

template <class Variant>
FUSENORM_DEVICE void store_halves(const ActivationBackward& problem, const Tile& tile,
                                  Halves<Variant::vectors> halves) {
  if constexpr (can_pair<Variant>) {
    if (problem.interleaved) {
      halves.gate.update(
          [](float gate, float up) {
            return reinterpret_bits<float>(pack_pair(typename Variant::Type{}, gate, up));
          },
          halves.up);
      if (problem.dgate)
        store_as<Variant, Float32>(problem.extent, problem.dgate, tile, halves.gate);
      return;
    }
  }
  const TileAccess<Variant> access{problem.extent, tile};
  if (problem.dgate) access.store(problem.dgate, halves.gate);
  if (problem.dup) access.store(problem.dup, halves.up);
}

template <class Variant>
FUSENORM_DEVICE Values<Variant::vectors> times_up(const ActivationProblem& problem,
                                                  Values<Variant::vectors> activated,
                                                  const Values<Variant::vectors>& up) {
  if (problem.round_activation) round_to<Variant>(problem.gate.dtype, activated);
  activated.update([&](float a, float u) { return a * Functions::factor(problem.gating, u); }, up);
  return activated;
}

// So many rows from `first` on. A team without one takes the row `nowhere`.
template <class Variant, bool kQuantized>
FUSENORM_DEVICE void activate_rows(const ActivationForward& problem, Team<Variant>& team,
                                   int64_t first, int count, int64_t nowhere) {
  const int teams = team.geometry.teams;
  for (int64_t row = first + thread_y(); count > 0; row += teams, count -= teams) {
    const int own = static_cast<int>(thread_y());
    const auto result = load_row(team, own < count ? row : nowhere, [&](const Tile& tile) {
      const unsigned ahead = team.geometry.rows_ahead;
      if (!Variant::streamed && ahead != 0) prefetch_halves(problem, team, row + ahead);
      Halves<Variant::vectors> halves = load_halves<Variant>(problem, tile);
      Functions::visit(problem.kind, problem.gating, [&](auto function) {
        halves.gate.update([&](float gate) { return function(gate).value; });
      });
      return times_up<Variant>(problem, halves.gate, halves.up);
    });
    write_row<kQuantized>(problem.sink, team, result);
  }
}

FUSENORM_DEVICE uint32_t used_rows(const ActivationForward& problem, int team_threads) {
  const unsigned lane = (thread_y() * team_threads + thread_x()) % warp_lanes;
  uint32_t total = 0;
  for (unsigned expert = lane; expert < problem.experts; expert += warp_lanes)
    total += problem.rows_of(expert);
  for (int stride = 1; stride < warp_lanes; stride *= 2)
    total += reinterpret_bits<uint32_t>(shuffle_xor(reinterpret_bits<float>(total), stride));
  return total;
}

template <class Variant, bool kQuantized>
FUSENORM_KERNEL(Variant::streamed ? activation::streaming_threads : activation::options_threads)
void forward_kernel(FUSENORM_PARAMETER ActivationForward whole,
                    FUSENORM_PARAMETER Geometry geometry) {
  Team<Variant> team(geometry, whole.extent, Place{});
  const int64_t nowhere = past_every_row(whole.extent, whole.sink);
  // This block has `left` rows, from the row `first` of the expert at hand.
  int64_t first = int64_t{team.block} * geometry.teams;
  int left = static_cast<int>(smaller<int64_t>(geometry.teams, nowhere - first));
  if (whole.counts != nullptr) {
    const uint32_t used = used_rows(whole, team.threads());
    const int64_t share = divide_up(used, static_cast<uint32_t>(geometry.row_blocks));
    first = team.block * share;
    left = static_cast<int>(smaller<int64_t>(share, used - first));
  }
  for (int expert = 0; left > 0; ++expert) {
    const int64_t rows = whole.counts == nullptr ? nowhere : whole.rows_of(expert);
    if (first >= rows) {
      first -= rows;
      continue;
    }
    const auto taken = static_cast<int>(smaller<int64_t>(left, rows - first));
    left -= taken;
    const ActivationForward problem = whole.of_expert(expert);
    Team<Variant> own(team, problem.extent);
    activate_rows<Variant, kQuantized>(problem, own, first, taken, nowhere);
    team.go_on_from(own);
    first = 0;
  }
}

template <class Variant>
FUSENORM_KERNEL(backward_threads)
void backward_kernel(FUSENORM_PARAMETER ActivationBackward problem,
                     FUSENORM_PARAMETER Geometry geometry) {
  const Team<Variant> team(geometry, problem.extent, Place{});
  const Tile tile = team.tile(team.first_row());
  const TileAccess<Variant> access{problem.extent, tile};
  const auto pending_dy = access.load_when_unpacked(problem.dy);
  Halves<Variant::vectors> halves = load_halves<Variant>(problem, tile);
  const auto dy = pending_dy.unpack();
  Functions::visit(problem.kind, problem.gating, [&](auto function) {
    FUSENORM_UNROLL
    for (int j = 0; j < Variant::vectors; ++j) {
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i) {
        Functions::to_gradients(function, problem.gating, dy.at[j][i], halves.gate.at[j][i],
                                halves.up.at[j][i]);
      }
    }
  });
  store_halves<Variant>(problem, tile, halves);
}

}  // namespace

void launch_with_options(const ActivationForward& problem, const Plan& plan,
                         const DeviceScope& device) {
  with_choice<activation::options_forward_is_built, having<activation::with_fp8>>(
      plan, [&]<class Chosen>(Chosen) {
        launch(forward_kernel<typename Chosen::Variant, Chosen::has(activation::with_fp8)>,
               plan.shape(), device, problem, plan.geometry);
      });
}

void launch_with_options(const ActivationBackward& problem, const Plan& plan,
                         const DeviceScope& device) {
  with_choice<activation::options_backward_is_built>(plan, [&]<class Chosen>(Chosen) {
    launch(backward_kernel<typename Chosen::Variant>, plan.shape(), device, problem, plan.geometry);
  });
}

}  // namespace fusenorm::cuda
