// The usual heads: 64 or 128 wide in 16 bits, rotated whole, with one weight for all.
//
// The arithmetic is that of kernels.cu, whose addresses, masks and tables cost as much again. Here
// a thread has every column's partner itself and issues all its loads at once. Unless it sums over
// rows, it takes a run of one token's heads, which share their tables.
#include "ops/rope/sides.cuh"

namespace fusenorm::cuda {
namespace {

using Floats = Values<general_vectors>;

template <class Chosen>
struct Head : Chosen::Variant {
  static constexpr int width = rope::usual_width(Chosen::choice);
  static constexpr int team_lanes = width / (general_vectors * vector_width);
  using Table = std::conditional_t<Chosen::has(rope::wide_tables), Float32, typename Head::Type>;

  // The plan's, with constants for what the width promises.
  static FUSENORM_DEVICE Geometry known(Geometry geometry) {
    geometry.warps = geometry.segments = 1;
    geometry.clustered = false;
    assume(block_x() == 0);
    assume(thread_x() < team_lanes);
    return geometry;
  }

  static FUSENORM_DEVICE RopeSide known(RopeSide side) {
    side.extent.width = width;
    side.divisor = width;
    return side;
  }
};

template <class Head>
class Angles {
 public:
  FUSENORM_DEVICE Angles(const RopeSide& side, const Tile& tile)
      : cos_(load(side, side.cos, tile)), sin_(load(side, side.sin, tile)) {}

  template <bool kBackward>
  [[nodiscard]] FUSENORM_DEVICE Floats turn(const Floats& values, bool interleaved) const {
    return interleaved ? turn<kBackward, 0, 1>(values) : turn<kBackward, 1, 0>(values);
  }

 private:
  using Table = Packed<typename Head::Table, general_vectors>;

  static FUSENORM_DEVICE Table load(const RopeSide& side, const Stream& table, const Tile& tile) {
    const char* row = shared_row<Head>(side.extent, table, tile.row);
    return fetch<Head, typename Head::Table>(row, table, tile);
  }

  // Element i of vector j has its partner at i ^ kElement of j ^ kVector.
  template <bool kBackward, int kVector, int kElement>
  [[nodiscard]] FUSENORM_DEVICE Floats turn(const Floats& values) const {
    const Floats cos = cos_.unpack(), sin = sin_.unpack();
    Floats result;
    result.fill([&](int j, int i) {
      const int vector = j ^ kVector, element = i ^ kElement;
      const float straight = values.at[j][i] * cos.at[j][i];
      const float crossed =
          values.at[vector][element] * (kBackward ? sin.at[vector][element] : sin.at[j][i]);
      const bool leads = vector > j || element > i;
      return leads == kBackward ? straight + crossed : straight - crossed;
    });
    return result;
  }

  Table cos_, sin_;
};

template <class Head>
FUSENORM_DEVICE Floats weights_of(const RopeSide& side, const Team<Head>& team) {
  Floats weights;
  weights.fill([](int, int) { return 1.0F; });
  const Tile columns = team.columns();
  apply_weight(side, TileAccess<Head>{side.extent, columns}, weights);
  return weights;
}

template <class Head>
FUSENORM_DEVICE void normalise(const RopeProblem& problem, const RopeSide& side, Team<Head>& team,
                               const Tile& tile, const Floats& weights, Floats& values) {
  const float r = inverse_root(HeldRow<Head, Floats>{team, tile, values}, side, problem.eps);
  if (side.statistics != nullptr && team.leads() && tile.holds(0)) side.statistics[tile.row] = r;
  values.scale(r);
  if (problem.round_before_weight) round_to<Head>({}, values);
  values.multiply(weights);
  round_to<Head>({}, values);
}

// Forward; or backward without the norm.
template <class Head, bool kBackward>
FUSENORM_KERNEL(backward_threads)
void run_kernel(FUSENORM_PARAMETER RopeProblem problem, FUSENORM_PARAMETER Geometry planned,
                FUSENORM_PARAMETER unsigned q_blocks) {
  const Geometry geometry = Head::known(planned);
  const RopeSide side = Head::known(side_of_block(problem, q_blocks));
  Team<Head> team(geometry, side.extent, place_in_side(q_blocks));
  const auto heads = static_cast<uint32_t>(larger<int64_t>(side.heads, 1));
  const uint32_t runs = divide_up<uint32_t>(heads, geometry.run);
  const auto own = static_cast<uint32_t>(team.first_row());
  const uint32_t first_head = own % runs * geometry.run,
                 first_row = own / runs * heads + first_head;
  const auto tile_of = [&](uint32_t index) {
    Tile tile = team.tile(first_row + index);
    if (index >= geometry.run || first_head + index >= heads) tile.remaining = 0;
    return tile;
  };

  Packed<typename Head::Type, general_vectors> inputs[rope::longest_run];
  FUSENORM_UNROLL
  for (int index = 0; index < rope::longest_run; ++index) {
    inputs[index] = TileAccess<Head>{side.extent, tile_of(index)}.start_load(
        kBackward ? side.dy : side.terms.x);
  }
  const Angles<Head> angles(side, tile_of(0));
  const Floats weights = weights_of(side, team);

  FUSENORM_UNROLL
  for (int index = 0; index < rope::longest_run; ++index) {
    if (index == 1 && geometry.run == 1) return;
    const Tile tile = tile_of(index);
    Floats values = inputs[index].unpack();
    if (!kBackward && problem.normalised) normalise(problem, side, team, tile, weights, values);
    TileAccess<Head>{side.extent, tile}.store(
        side.out, angles.template turn<kBackward>(values, problem.interleaved));
  }
}

template <class Head>
FUSENORM_DEVICE void side_backward(const RopeBackward& problem, const RopeSide& side,
                                   Team<Head>& team) {
  Accumulator<Head> dweight(side.dweight, problem.sums.pitch, team);
  const Floats weights = weights_of(side, team);
  const auto load = [&](const TileAccess<Head>& access, auto meanwhile) {
    const auto dy = access.start_load(side.dy);
    const Angles<Head> angles(side, access.tile);
    const auto x = access.start_load(side.terms.x);
    meanwhile();
    return Factors<general_vectors>{x.unpack(),
                                    angles.template turn<true>(dy.unpack(), problem.interleaved)};
  };
  through_head_norms(side, team, dweight, load,
                     [&](const TileAccess<Head>&, Floats& g) { g.multiply(weights); });
  dweight.flush();
}

template <class Head>
FUSENORM_KERNEL(backward_threads)
void summing_kernel(FUSENORM_PARAMETER RopeBackward problem, FUSENORM_PARAMETER Geometry planned) {
  const Geometry geometry = Head::known(planned);
  const RopeSide q = Head::known(problem.sides[0]), k = Head::known(problem.sides[1]);
  Team<Head> q_team(geometry, q.extent, Walk{}, q.terms.x, q.dy);
  side_backward(problem, q, q_team);
  Team<Head> k_team(q_team, k.extent);
  side_backward(problem, k, k_team);
}

template <class Chosen, bool kBackward>
void launch_runs(const RopeProblem& problem, const Plan& plan, const DeviceScope& device) {
  launch(run_kernel<Head<Chosen>, kBackward>, plan.shape(), device, problem, plan.geometry,
         rope::blocks_of(problem.sides[0], plan));
}

}  // namespace

void rope::launch_usual(const RopeForward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<usual_forward_is_built>(
      plan, [&]<class Chosen>(Chosen) { launch_runs<Chosen, false>(problem, plan, device); });
}

void rope::launch_usual(const RopeBackward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<usual_backward_is_built>(plan, [&]<class Chosen>(Chosen) {
    if constexpr (Chosen::has(with_norm)) {
      launch(summing_kernel<Head<Chosen>>, plan.shape(), device, problem, plan.geometry);
    } else {
      launch_runs<Chosen, true>(problem, plan, device);
    }
  });
}

}  // namespace fusenorm::cuda
