// Forward:   y = n * cos + rotate(n) * sin, where n is the head's RMSNorm in its own dtype.
// Backward:  dn = dy * cos - rotate(dy * sin), which then goes through the norm.
//
// A row is one head of one token. Forward, q's blocks come first and then k's. Backward, each block
// walks its rows of q and then of k, as in the norms' backward pass.
#include <cmath>

#include "ops/rope/sides.cuh"

namespace fusenorm::cuda {
namespace {

// Loads, for each rotated column of a tile, its partner in the other half.
template <class Variant>
struct PartnerAccess {
  using Floats = Values<Variant::vectors>;

  const Extent& extent;
  const Tile& rotated;
  int64_t half;

  [[nodiscard]] FUSENORM_DEVICE bool leads(int vector, int element) const {
    const auto left =
        static_cast<int>(smaller<int64_t>(larger<int64_t>(half - rotated.column, 0), 1 << 20));
    return vector * rotated.step + element < left;
  }

  [[nodiscard]] FUSENORM_DEVICE Floats load(const Stream& stream) const {
    const char* own = extent.row_start(stream, rotated.row) + rotated.column * stream.column_stride;
    Floats values;
    Variant::with_weight_type(stream.dtype, [&]<class Type>(Type) {
      const int64_t stride = stream.column_stride;
      const char* next = nullptr;
      values = gather<Type, Variant::vectors>(rotated, [&](int j, int i) {
                 next = opaque(i == 0 ? own + j * rotated.step * stride : next + stride);
                 return leads(j, i) ? next + half * stride : next - half * stride;
               }).unpack();
    });
    return values;
  }

  template <class Function>
  FUSENORM_DEVICE void weigh(Floats& values, const char* /*row*/, const Stream& stream,
                             Function function) const {
    values.update(function, load(stream));
  }
};

template <class Variant, class Access>
FUSENORM_DEVICE void weigh_head(const RopeSide& side, const Access& access, int64_t row,
                                Values<Variant::vectors>& values) {
  if (!side.weight) return;
  const char* weights =
      side.weight_per_head ? shared_row<Variant>(side.extent, side.weight, row) : side.weight.data;
  access.weigh(values, weights, side.weight, TimesWeight{side.weight_offset});
}

template <class Variant>
class Rotation {
  using Floats = Values<Variant::vectors>;

 public:
  FUSENORM_DEVICE Rotation(const RopeProblem& problem, const RopeSide& side, const Tile& tile,
                           int64_t position = 0)
      : problem_(problem), side_(side), rotated_(tile), position_(position) {
    const int64_t left = larger<int64_t>(problem.rotary_width - tile.column, 0);
    rotated_.remaining = static_cast<int>(smaller<int64_t>(tile.remaining, left));
  }

  [[nodiscard]] FUSENORM_DEVICE Floats times_sin(const Floats& values) const {
    return times(values, moved(side_.sin, position_, side_.positions.sin_stride));
  }

  // rotate(values). A uniform variant has the partners in its warp. In the others, compute(access)
  // makes them again from memory.
  template <class Compute>
  [[nodiscard]] FUSENORM_DEVICE Floats rotate(const Floats& values, Compute compute) const {
    const int64_t half = problem_.rotary_width / 2;
    Floats result;
    if (problem_.interleaved) {
      result.fill(
          [&](int j, int i) { return i % 2 == 0 ? -values.at[j][i ^ 1] : values.at[j][i ^ 1]; });
    } else if (half ==
               rotated_.step) {  // the usual head sizes: a thread's two vectors are partners
      result.fill([&](int j, int i) { return j == 0 ? -values.at[1][i] : values.at[0][i]; });
    } else if constexpr (Variant::uniform) {
      result = from_other_lanes(values);
    } else {
      const PartnerAccess<Variant> access{side_.extent, rotated_, half};
      const Floats partners = compute(access);
      result.fill([&](int j, int i) {
        return access.leads(j, i) ? -partners.at[j][i] : partners.at[j][i];
      });
    }
    return result;
  }

  // values * cos + sign * crossed in the rotated columns; the others stay as they are.
  FUSENORM_DEVICE void mix(Floats& values, float sign, const Floats& crossed) const {
    const Floats straight = times(values, moved(side_.cos, position_, side_.positions.cos_stride));
    values.fill([&](int j, int i) {
      return rotated_.holds(j, Variant::ragged ? i : 0)
                 ? Math::multiply_add(sign, crossed.at[j][i], straight.at[j][i])
                 : values.at[j][i];
    });
  }

 private:
  [[nodiscard]] FUSENORM_DEVICE Floats times(Floats values, const Stream& table) const {
    const char* row = shared_row<Variant>(side_.extent, table, rotated_.row);
    TileAccess<Variant>{side_.extent, rotated_}.weigh(values, row, table, Times{});
    return values;
  }

  [[nodiscard]] FUSENORM_DEVICE Floats from_other_lanes(const Floats& values) const {
    const int half = static_cast<int>(problem_.rotary_width / 2), step = rotated_.step;
    Floats result;
    result.fill([&](int j, int i) {
      const int column = static_cast<int>(rotated_.column) + j * step;
      const int partner = column < half ? column + half : column - half;
      const int lane = (partner & (step - 1)) / vector_width;
      const float first = shuffle_from(values.at[0][i], lane, step / vector_width);
      const float second = shuffle_from(values.at[1][i], lane, step / vector_width);
      return (column < half ? -1.0F : 1.0F) * (partner < step ? first : second);
    });
    return result;
  }

  const RopeProblem& problem_;
  const RopeSide& side_;
  Tile rotated_;
  int64_t position_;
};

template <class Variant>
FUSENORM_KERNEL(rope::most_threads(Variant::uniform))
void rope_forward_kernel(FUSENORM_PARAMETER RopeForward problem,
                         FUSENORM_PARAMETER Geometry geometry,
                         FUSENORM_PARAMETER unsigned q_blocks) {
  using Floats = Values<Variant::vectors>;
  const RopeSide& side = side_of_block(problem, q_blocks);
  const Place place = place_in_side(q_blocks);
  Team<Variant> team(geometry, side.extent, place, side.terms.x);
  const int64_t row = team.first_row();
  const auto x = load_row(team, row, [&](const Tile& tile) {
    const auto pending = TileAccess<Variant>{side.extent, tile}.start_load(side.terms.x);
    // Memory would idle while this block waits for the tables.
    if (Variant::uniform && Variant::element_size == 2 && geometry.rows_ahead != 0)
      team.prefetch(row + geometry.rows_ahead, side.terms.x);
    return pending.unpack();
  });

  float r = 1;
  if (problem.normalised) r = inverse_root(x, side, problem.eps);
  if (side.statistics != nullptr && team.leads() && team.has(row)) side.statistics[row] = r;
  const auto normalise = [&](const auto& access, Floats values) {
    if (!problem.normalised) return values;
    values.scale(r);
    if (problem.round_before_weight) round_to<Variant>(side.terms.x.dtype, values);
    weigh_head<Variant>(side, access, row, values);
    round_to<Variant>(side.terms.x.dtype, values);
    return values;
  };

  x.finish([&](const Tile& tile, const Floats& values) {
    const TileAccess<Variant> access{side.extent, tile};
    const bool looks_up = !Variant::uniform && side.positions.stream && team.has(row);
    const int64_t position = looks_up ? side.positions.of(side.extent, row) : 0;
    const Rotation<Variant> rotation(problem, side, tile, position);
    Floats n = normalise(access, values);
    const Floats turned = rotation.rotate(
        n, [&](const auto& partners) { return normalise(partners, partners.load(side.terms.x)); });
    rotation.mix(n, position < 0 ? NAN : 1, rotation.times_sin(turned));
    // Another thread may have yet to load these columns as its partners.
    if (!Variant::uniform && !Variant::streamed && problem.in_place) sync_block();
    access.store(side.out, n);
  });
}

template <class Variant, class Pending>
FUSENORM_DEVICE Values<Variant::vectors> before_rotation(const RopeBackward& problem,
                                                         const RopeSide& side, const Tile& tile,
                                                         const Pending& dy) {
  const Rotation<Variant> rotation(problem, side, tile);
  const auto turned = rotation.rotate(rotation.times_sin(dy.unpack()), [&](const auto& partners) {
    auto product = partners.load(side.dy);
    product.multiply(partners.load(side.sin));
    return product;
  });
  auto dn = dy.unpack();
  rotation.mix(dn, -1, turned);
  return dn;
}

template <class Variant>
FUSENORM_DEVICE void side_backward(const RopeBackward& problem, const RopeSide& side,
                                   Team<Variant>& team) {
  Accumulator<Variant> dweight(side.dweight, problem.sums.pitch, team);
  const auto load = [&](const TileAccess<Variant>& access, auto meanwhile) {
    const auto x = access.load_when_unpacked(side.terms.x);
    const auto dy = access.load_when_unpacked(side.dy);
    meanwhile();
    const auto g = before_rotation<Variant>(problem, side, access.tile, dy);
    return Factors<Variant::vectors>{x.unpack(), g};
  };
  through_head_norms(side, team, dweight, load, [&](const TileAccess<Variant>& access, auto& g) {
    weigh_head<Variant>(side, access, access.tile.row, g);
  });
  if (problem.sums.totals == 1) return dweight.flush();
  dweight.flush_each_team();
}

template <class Variant>
FUSENORM_KERNEL(backward_threads)
void rope_backward_kernel(FUSENORM_PARAMETER RopeBackward problem,
                          FUSENORM_PARAMETER Geometry geometry) {
  const auto& [q, k] = problem.sides;
  Team<Variant> q_team(geometry, q.extent, Walk{}, q.terms.x, q.dy);
  side_backward(problem, q, q_team);
  Team<Variant> k_team(q_team, k.extent);
  side_backward(problem, k, k_team);
}

// Without the norm nothing is summed, and backward has forward's geometry.
template <class Variant>
FUSENORM_KERNEL(rope::most_threads(Variant::uniform))
void rotation_backward_kernel(FUSENORM_PARAMETER RopeBackward problem,
                              FUSENORM_PARAMETER Geometry geometry,
                              FUSENORM_PARAMETER unsigned q_blocks) {
  const RopeSide& side = side_of_block(problem, q_blocks);
  const Team<Variant> team(geometry, side.extent, place_in_side(q_blocks), side.dy);
  const Tile tile = team.tile(team.first_row());
  const TileAccess<Variant> access{side.extent, tile};
  access.store(side.out, before_rotation<Variant>(problem, side, tile, access.start_load(side.dy)));
}

}  // namespace

void launch_planned(const RopeForward& problem, const Plan& plan, const DeviceScope& device) {
  if (rope::usual_width(plan.choice) != 0) return rope::launch_usual(problem, plan, device);
  with_choice<rope::forward_is_built>(plan, [&]<class Chosen>(Chosen) {
    launch(rope_forward_kernel<typename Chosen::Variant>, plan.shape(), device, problem,
           plan.geometry, rope::blocks_of(problem.sides[0], plan));
  });
}

void launch_planned(const RopeBackward& problem, const Plan& plan, const DeviceScope& device) {
  if (rope::usual_width(plan.choice) != 0) return rope::launch_usual(problem, plan, device);
  with_choice<rope::backward_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    if constexpr (Chosen::has(rope::with_norm)) {
      launch(rope_backward_kernel<Variant>, plan.shape(), device, problem, plan.geometry);
    } else {
      launch(rotation_backward_kernel<Variant>, plan.shape(), device, problem, plan.geometry,
             rope::blocks_of(problem.sides[0], plan));
    }
  });
}

}  // namespace fusenorm::cuda
