// Carries the state from chunk to chunk, or its gradient the other way. chunks.cuh has the names.
//
// The columns of a state never meet. So each warp keeps 16 of them in its registers, transposed,
// and all its products have them, or what follows from them, as the left factor. Warps share only
// the chunk's inputs. A backward pass runs both directions at once, and each leaves a trail.
#include "ops/recurrence/chunks.cuh"

namespace fusenorm::cuda {
namespace {

// That many threads walk. If a block has as many again, those move the data, and else the walkers
// do.
constexpr int threads = walked_columns / 16 * warp_lanes;

template <int kKeys>
struct Stage {
  TokenTile<kKeys> q, k;
  TokenTile<walked_columns> values;  // V or dY, which each warp then replaces with Y or dV
  ChunkMatrices matrices;
  WalkFactors factors;
};

template <int kKeys>
struct Memory {
  Stage<kKeys> stages[2];
};
static_assert(sizeof(Memory<128>) <= 113 << 10, "so that two blocks fit a multiprocessor");

template <class Type, int kKeys, bool kDelta>
struct Walk {
  using Tokens = Sums<Type, chunk_tokens>;

  const Recurrence& call;
  int head, first_column;  // the block's
  Sums<Type, kKeys> state;
  float probe = 0;  // zero, until a result is not finite

  template <int kColumns>
  FUSENORM_DEVICE void watch(Sums<Type, kColumns>& results) {
    results.each([&](float value, int, int) { probe = fmaf(value, 0.0F, probe); });
  }

  [[nodiscard]] FUSENORM_DEVICE int own_column() const { return first_column + 16 * warp_index(); }

  // Calls use(number in registers, number in memory).
  template <class Use>
  FUSENORM_DEVICE void pair_with(const Array& states, const Sequence& sequence, Use use) {
    if (!states) return;
    char* first =
        states.at(sequence.index, head, state.column(0, 0), own_column() + RowPair::row(0));
    state.each([&](float& value, int j, int i) {
      char* at = first + (8 * j + i % 2) * states.strides[2] + i / 2 * 8 * states.strides[3];
      use(value, *reinterpret_cast<float*>(at));
    });
  }

  template <int kColumns>
  FUSENORM_DEVICE void leave(const Operand<Type, kColumns>& rows, uint16_t* trail,
                             int64_t place) const {
    rows.store(ByPieces<kColumns>{trail + (place * call.value_width + own_column()) * kColumns});
  }

  FUSENORM_DEVICE void leave(const Precise<Type, chunk_tokens>& rows, const Trail& trail,
                             int64_t place) const {
    leave(rows.high, trail.values, place);
    leave(rows.low, trail.rests, place);
  }

  static FUSENORM_DEVICE auto own_values(Stage<kKeys>& stage) {
    return stage.values.matrix().transposed().from(16 * warp_index(), 0);
  }

  FUSENORM_DEVICE void replace_values(Tokens& results, Stage<kKeys>& stage) {
    watch(results);
    sync_warp();
    results.rounded().store(own_values(stage));
  }

  FUSENORM_DEVICE void decay_state(const WalkFactors& factors) {
    state.scale_rows({{factors.whole_decay, factors.whole_decay}});
  }

  // A step gives its results if it is the block's `own`, and otherwise only carries the state.
  // Where keys repeat, the rows of the delta rule's U cancel each other. So they keep more digits,
  // and for the gradients so do E and T.
  FUSENORM_DEVICE void forward(bool own, int64_t place, Stage<kKeys>& stage) {
    const WalkFactors& factors = stage.factors;
    const Trail& trail = call.forward_trail;
    const auto before = state.rounded();
    if (own && call.backward) {
      leave(before, trail.states, place);
      if (keeps_state_rests<Type> && kDelta) leave(state.rest(before), trail.state_rests, place);
    }
    auto errors = Operand<Type, chunk_tokens>::load(own_values(stage));
    Tokens u;
    if constexpr (kDelta) {
      const auto t = matrix_of(stage.matrices.transposed_t).transposed();
      Tokens exact;
      exact.add_product(before, stage.k.matrix());
      decay_state(factors);
      exact.each([&](float& value, int j, int i) {
        const int token = exact.column(j, i);
        value = factors.beta[token] * fmaf(-factors.k_reads[token], value, errors.number(j, i));
      });
      errors = exact.rounded();
      if (call.backward) {
        u.add_product(Precise<Type, chunk_tokens>{errors, exact.rest(errors)}, t, Lower{});
        u.add_product(errors, matrix_of(stage.matrices.rest_of_t).transposed(), Lower{});
        if (own) leave(u.precise(), trail, place);
      } else {
        u.add_product(errors, t, Lower{});
      }
    } else {
      decay_state(factors);
      u = Tokens::of(errors);
    }
    if (own && !call.backward) {
      Tokens y;
      y.add_product(before, stage.q.matrix());
      y.scale_columns(factors.q_reads);
      y.add_product(errors, matrix_of(stage.matrices.reads), Lower{});
      replace_values(y, stage);
    }
    state.add_product(factor_of<kDelta>(u.scale_columns(factors.k_writes)),
                      stage.k.matrix().transposed());
  }

  // X = T' f K dS' + R' dY,  dV = beta X,  dS = e[63] dS' + (e Q)' dY - (e K)' dV.
  FUSENORM_DEVICE void backward(bool own, int64_t place, Stage<kKeys>& stage) {
    constexpr bool precise = keeps_state_rests<Type> && kDelta;
    const WalkFactors& factors = stage.factors;
    const Trail& trail = call.backward_trail;
    Tokens x;
    if (own || kDelta) {
      const auto after = factor_of<precise>(state);
      if constexpr (precise) {
        if (own) leave(after.high, trail.states, place);
        if (own) leave(after.low, trail.state_rests, place);
      } else if (own) {
        leave(after, trail.states, place);
      }
      x.add_product(after, stage.k.matrix());
    }
    const auto dy = Operand<Type, chunk_tokens>::load(own_values(stage));
    decay_state(factors);
    state.add_product(Tokens::of(dy).scale_columns(factors.q_reads).rounded(),
                      stage.q.matrix().transposed());
    if (!own && !kDelta) return;
    x.scale_columns(factors.k_writes);
    if constexpr (kDelta) {
      const auto kept = x.precise();
      x = {};
      x.add_product(kept, matrix_of(stage.matrices.transposed_t), Upper{});
      x.add_product(kept.high, matrix_of(stage.matrices.rest_of_t), Upper{});
    }
    x.add_product(dy, matrix_of(stage.matrices.reads).transposed(), Upper{});
    if constexpr (kDelta) {
      if (own) leave(x.precise(), trail, place);
      x.scale_columns(factors.beta);
    }
    if (own) replace_values(x, stage);
    if constexpr (kDelta) {
      x.each([&](float& value, int j, int i) { value *= -factors.k_reads[x.column(j, i)]; });
      state.add_product(factor_of<precise>(x), stage.k.matrix().transposed());
    }
  }
};

// The chunks that a block goes through, and their way to and from memory. The steps from `first` on
// are its own.
template <int kKeys, bool kDelta>
struct Route {
  const Recurrence& call;
  Sequence sequence;
  int head, first_column;
  bool reverse;
  int chunks = divide_up(sequence.length, +chunk_tokens), key_head = head / call.group;
  int first_slot = call.sequences.first_slot(sequence.index, chunk_tokens);
  int first = 0, end = 0;

  [[nodiscard]] FUSENORM_DEVICE int index_of(int step) const {
    return reverse ? chunks - 1 - step : step;
  }
  [[nodiscard]] FUSENORM_DEVICE Chunk chunk_of(int step) const {
    return {sequence, index_of(step) * chunk_tokens};
  }
  [[nodiscard]] FUSENORM_DEVICE int place_of(int step) const {
    return (first_slot + index_of(step)) * call.heads + head;
  }

  // All but the values.
  FUSENORM_DEVICE void fetch_shared(int step, Stage<kKeys>& stage) const {
    const Chunk chunk = chunk_of(step);
    const auto& [matrices, factors] = call.summaries[place_of(step)];
    const bool own = step >= first;
    const bool reads = reverse ? own || kDelta : own && !call.backward;
    if (reads || reverse) stage.q.template fetch<threads>(call.q, chunk, key_head, 0);
    if (reads || !reverse) stage.k.template fetch<threads>(call.k, chunk, key_head, 0);
    if (reads) fetch_object<threads>(stage.matrices.reads, &matrices.reads);
    fetch_object<threads>(stage.factors, static_cast<const WalkFactors*>(&factors));
    if (!kDelta) return;
    fetch_object<threads>(stage.matrices.transposed_t, &matrices.transposed_t);
    if (call.backward) fetch_object<threads>(stage.matrices.rest_of_t, &matrices.rest_of_t);
  }

  // Writes the results of the step that is `done` with this stage, and starts on the `next` one's
  // inputs.
  FUSENORM_DEVICE void move(int done, int next, Stage<kKeys>& stage) const {
    if (next < end) fetch_shared(next, stage);
    if (done >= first && reverse == call.backward)
      stage.values.template put<threads>(reverse ? call.dv : call.y, chunk_of(done), head,
                                         first_column);
    if (next < end)
      stage.values.template fetch<threads>(reverse ? call.dy : call.v, chunk_of(next), head,
                                           first_column);
  }
};

// The grid's y counts the segments, and within each the directions.
template <class Type, int kKeys, bool kDelta>
FUSENORM_KERNEL(2 * threads)
void walk_kernel(FUSENORM_PARAMETER Recurrence call, FUSENORM_PARAMETER int stage_count,
                 FUSENORM_PARAMETER int segments) {
  // Blocks that read the same q and k are neighbours, and so find them in L2.
  const int parts = call.value_width / walked_columns, row = block_x() / parts;
  const int head = row % call.heads, column = block_x() % parts * walked_columns;
  const bool reverse = call.backward && block_yz() % 2 == 0;
  const int segment = call.backward ? block_yz() / 2 : block_yz();
  const bool walks = uniform_warp_index() < threads / warp_lanes;
  const bool moves = !walks || threads_x() == threads;
  wait_for_previous_kernel();
  Route<kKeys, kDelta> route{call, call.sequences[row / call.heads], head, column, reverse};
  route.first = route.chunks * segment / segments;
  route.end = route.chunks * (segment + 1) / segments;
  const bool last = segment + 1 == segments;
  if (route.first == route.end && !last) return;

  Walk<Type, kKeys, kDelta> walk{call, head, column};
  if (walks) {
    walk.pair_with(reverse ? call.dfinal_state : call.state, route.sequence,
                   [](float& held, float stored) { held = stored; });
  }
  Stage<kKeys>* stages = large_shared<Memory<kKeys>>().stages;
  const int ahead = stage_count - 1;
  FUSENORM_ROLLED
  for (int step = -ahead; step <= route.end; ++step) {
    start_step(stage_count, [&] {
      if (moves) route.move(step - 1, step + ahead, stages[(step + ahead) & ahead]);
    });
    if (!walks || step < 0 || step == route.end) continue;
    if (reverse) {
      walk.backward(step >= route.first, route.place_of(step), stages[step & ahead]);
    } else {
      walk.forward(step >= route.first, route.place_of(step), stages[step & ahead]);
    }
  }
  if (!walks) return;
  if (last) {
    walk.pair_with(reverse ? call.dstate : call.final_state, route.sequence,
                   [](float held, float& stored) { stored = held; });
  }
  walk.watch(walk.state);
  note_overflow<Type>(call, route.sequence, route.key_head, walk.probe);
}

}  // namespace

void launch_walks(const Recurrence& call, RecurrencePlan plan, const DeviceScope& device) {
  const LaunchShape shape{
      .grid_x = static_cast<unsigned>(call.extent.rows * (call.value_width / walked_columns)),
      .grid_y = (call.backward ? 2U : 1U) * plan.segments,
      .block_x = (plan.movers ? 2U : 1U) * threads};
  with_instance(call, [&]<class Type, int kKeys>() {
    launch_pipelined<Memory<kKeys>>(
        call.delta ? walk_kernel<Type, kKeys, true> : walk_kernel<Type, kKeys, false>, shape, call,
        device, plan.segments);
  });
}

}  // namespace fusenorm::cuda
