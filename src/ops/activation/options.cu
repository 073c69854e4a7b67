// The gated activations with any of their rarer options, which the other kernels then need not test
// for:  y = act(min(gate, limit)) * (clamp(up, limit) + up_offset).
//
// A thread has one tile of a row. With `counts`, a few blocks share each expert and walk its used
// rows, so that the unused ones cost nothing.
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

template <class Variant, bool kQuantized>
FUSENORM_KERNEL(activation::options_threads)
void forward_kernel(FUSENORM_PARAMETER ActivationForward whole,
                    FUSENORM_PARAMETER Geometry geometry) {
  const unsigned expert = block_yz() % geometry.slices;
  const Team<Variant> start(geometry, whole.extent, Place{block_yz() / geometry.slices});
  if (start.block >= geometry.row_blocks) return;
  const ActivationForward problem = whole.of_expert(expert);
  Team<Variant> team(start, problem.extent);
  const int64_t nowhere = past_every_row(whole.extent, whole.sink);
  const int64_t end = whole.counts == nullptr ? nowhere : problem.extent.rows;
  for (int64_t row = team.first_row(); row - thread_y() < end;
       row += geometry.row_blocks * geometry.teams) {
    const auto result = load_row(team, row < end ? row : nowhere, [&](const Tile& tile) {
      Halves<Variant::vectors> halves = load_halves<Variant>(problem, tile);
      Functions::visit(problem.kind, problem.gating, [&](auto function) {
        halves.gate.update([&](float gate) { return function(gate).value; });
      });
      return times_up<Variant>(problem, halves.gate, halves.up);
    });
    write_row<kQuantized>(problem.sink, team, result);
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
