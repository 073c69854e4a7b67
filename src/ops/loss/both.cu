// A token's loss and its logits' gradient, from one read of bfloat16 logits.
//
// A cluster holds the row in its registers, still packed, and goes over it three times: for the
// largest z, for the sums, and for the gradient. The sum leaves out the label's term, since only a
// label that dwarfs the other classes has a small loss to lose.
#include "cuda/team.cuh"
#include "ops/loss/walk.cuh"

namespace fusenorm::cuda {
namespace loss {
namespace {

using Steps = Softmax<Math>;

template <bool kRagged, int kVectors>
using Layout = Variant<std::conditional_t<kRagged, void, BFloat16>, kVectors, Form::any, kRagged>;

struct Highest : Largest {
  static constexpr float identity = -INFINITY;
};

struct Gradient {
  float factor, at_label;
  bool idle;
};

// A thread's share of a row.
template <bool kRagged>
class HeldLogits {
  using Stretch = Layout<kRagged, vectors>;

 public:
  FUSENORM_DEVICE HeldLogits(const Loss& problem, int64_t row) : problem_(problem), row_(row) {
    const char* logits = row_start<Stretch>(problem.extent, problem.logits, row);
    FUSENORM_UNROLL
    for (int k = 0; k < held_stretches; ++k)
      packed_[k] =
          fetch<Stretch, BFloat16>(logits, problem.logits, tile_at(problem, row, start(k)));
  }

  // Puts -inf for what lies past the row's end, or for all of it.
  FUSENORM_DEVICE void mask(bool all) {
    FUSENORM_UNROLL
    for (int k = 0; k < held_stretches; ++k) {
      Tile tile = tile_at(problem_, row_, start(k));
      tile.remaining = all ? 0 : tile.remaining;
      mask(tile, packed_[k]);
    }
  }

  FUSENORM_DEVICE void prefetch(int64_t row) const {
    FUSENORM_UNROLL
    for (int k = 0; k < held_stretches; ++k) {
      const Tile tile = tile_at(problem_, row, start(k));
      TileAccess<Stretch>{problem_.extent, tile}.prefetch(problem_.logits);
    }
  }

  [[nodiscard]] FUSENORM_DEVICE float highest() const {
    uint32_t pair = packed_[0].words[0][0];
    FUSENORM_UNROLL
    for (int k = 0; k < held_stretches; ++k) {
      FUSENORM_UNROLL
      for (int i = 0; i < vectors * 4; ++i)
        pair = larger_pair(BFloat16{}, pair, packed_[k].words[i / 4][i % 4]);
    }
    using Pair = Packed<BFloat16, 1>;
    return Highest::of(Pair::widen(pair), Pair::widen(pair >> 16));
  }

  // Calls step(tile, logits) for each vector. Without the test, the assembler would unpack them
  // once for all passes, and spill; but a ragged store needs its whole warp.
  template <class Step>
  FUSENORM_DEVICE void for_each_vector(Step step) {
    FUSENORM_UNROLL
    for (int k = 0; k < held_stretches; ++k) {
      FUSENORM_UNROLL
      for (int j = 0; j < vectors; ++j) {
        const Tile tile = tile_at(problem_, row_, start(k)).from(j);
        if (kRagged || tile.holds(0)) step(tile, unpack(packed_[k].words[j]));
      }
    }
  }

 private:
  static FUSENORM_DEVICE int start(int k) {
    const unsigned warp = (block_x() * threads_x() + thread_x()) / warp_lanes;
    return static_cast<int>(warp * held_stretches + k) * stretch;
  }

  static FUSENORM_DEVICE void mask(const Tile& tile, Packed<BFloat16, vectors>& packed) {
    if (tile.holds(vectors - 1)) return;
    FUSENORM_UNROLL
    for (int j = 0; j < vectors; ++j) {
      FUSENORM_UNROLL
      for (uint32_t& word : packed.words[j]) word = tile.holds(j) ? word : 0xFF80FF80;
    }
  }

  static FUSENORM_DEVICE Values<1> unpack(uint32_t (&words)[4]) {
    Packed<BFloat16, 1> vector;
    FUSENORM_UNROLL
    for (int i = 0; i < 4; ++i) {
      words[i] = reinterpret_bits<uint32_t>(pinned(reinterpret_bits<float>(words[i])));
      vector.words[0][i] = words[i];
    }
    return vector.unpack();
  }

  const Loss& problem_;
  int64_t row_;
  Packed<BFloat16, vectors> packed_[held_stretches];
};

FUSENORM_DEVICE void replace(const Tile& tile, int column, float value, Values<1>& values) {
  const auto place = static_cast<unsigned>(column - static_cast<int>(tile.column));
  if (place >= vector_width) return;
  values.fill([&](int, unsigned i) { return pinned(i == place ? value : values.at[0][i]); });
}

template <bool kRagged>
FUSENORM_KERNEL(most_forward_threads(kRagged, false))
void both_kernel(FUSENORM_PARAMETER LossBoth problem, FUSENORM_PARAMETER Geometry geometry) {
  using Vector = Layout<kRagged, 1>;
  const int64_t row = block_yz();
  if (row >= problem.extent.rows) return;
  Team<Vector> team(geometry, problem.extent, Place{});
  HeldLogits<kRagged> logits(problem, row);
  const int64_t given = problem.label(row);
  const int label = problem.selects(given) ? static_cast<int>(given) : -1;
  logits.mask(label < 0);
  // No block passes the first reduction, and so writes, before all have read this.
  const float of_label = label >= 0 ? logit_at<Vector>(problem, row, label) : -INFINITY;
  if (geometry.rows_ahead != 0 && row + geometry.rows_ahead < problem.extent.rows)
    logits.prefetch(row + geometry.rows_ahead);
  // One thread works the slopes out for its block, which waits for that. So its loads come first.
  const auto is_last = [] { return thread_x() + 1 == threads_x(); };
  if (is_last()) shared<Upstream>() = upstream_of<false>(problem, row, given);
  const auto z = [&](float logit) { return Steps::transformed<false>(problem, logit).value; };

  const float highest =
      team.template reduce<Highest>({}, Partials<1>{Highest::of(of_label, logits.highest())});
  // z - top, as a power of two. Instructions come close to bounding this kernel.
  constexpr float log2_e = Activations<Math>::log2_e;
  const float reference = finite_top(highest), steepness = problem.outer * log2_e;
  const auto below = [&](float logit) { return (logit - reference) * steepness; };

  float others = 0, weighted = 0;
  logits.for_each_vector([&](const Tile& tile, Values<1> values) {
    values.update([&](float logit) {
      const float d = Math::at_least(below(logit), -200), e = Math::exp2(d);
      weighted = Math::multiply_add(e, d, weighted);
      return e;
    });
    replace(tile, label, 0, values);
    others += pairwise<Sum, vector_width>(values.at[0]);
  });
  const TwoSums sums = team.sum_both({others}, {weighted});
  const RowSummary found{.top = z(highest),
                         .rest = Math::at_least(sums.first + (Math::exp2(below(of_label)) - 1), 0),
                         .weighted = sums.second / log2_e,
                         .chosen = z(of_label)};

  Gradient& gradient = shared<Gradient>();
  if (is_last()) {
    const Slopes slopes = slopes_of(problem, shared<Upstream>(), statistics_of(found, 0));
    gradient = {slopes.base, slopes.of_label<Math, false>(problem, of_label), slopes.idle};
  }
  sync_block();
  if (is_last() && static_cast<int>(block_x()) + 1 == geometry.segments)
    write_results(problem.forward, row, problem.label(row), found);
  const float factor = gradient.factor, at_label = gradient.at_label;
  const Stream target{.data = opaque(row_start<Vector>(problem.extent, problem.dlogits, row)),
                      .column_stride = problem.dlogits.column_stride};
  const auto store = [&](const Tile& tile, const Values<1>& values) {
    store_as<Vector, BFloat16>({}, target, tile, values);
  };
  if (gradient.idle)
    return logits.for_each_vector([&](const Tile& tile, const Values<1>&) { store(tile, {}); });
  logits.for_each_vector([&](const Tile& tile, Values<1> values) {
    values.update([&](float logit) { return Math::exp2(below(logit)) * factor; });
    replace(tile, label, at_label, values);
    store(tile, values);
  });
}

}  // namespace
}  // namespace loss

void launch_planned(const LossBoth& problem, const Plan& plan, const DeviceScope& device) {
  if (!plan.choice.streamed) {
    return launch(plan.choice.ragged ? loss::both_kernel<true> : loss::both_kernel<false>,
                  plan.shape(), device, problem, plan.geometry);
  }
  const LossBackward& backward = problem;
  launch_planned(problem.forward, plan_for(problem.forward, device.gpu()), device);
  launch_planned(backward, plan_for(backward, device.gpu()), device);
}

}  // namespace fusenorm::cuda
