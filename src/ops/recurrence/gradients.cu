// The gradients of q, k, g and beta, from the trails of the two walks. chunks.cuh has the names.
//
// With W = D * (dY U') and M = -beta below(D * (X U')), where X = T' dU:
//
//   dQ = e dY S' + W K
//   dK = (-beta e X S' + M K) + (f U dS' + W' Q + M' K)     k as it erases, and as it writes
//   dG = q . dq + k . (the first part) - k . (the second)
//
// A block takes one key head of one chunk, and so can add up the value heads that share it. It then
// goes on to another, whose first inputs have been on their way meanwhile. Each warp has 16 tokens
// and half of the keys' width.
//
// The terms of dG largely cancel in g's gradient, which is their sum from the end. They do so
// exactly, since both sides use the same W and M. Where keys repeat, the terms within the delta
// rule's products cancel too. So U, X, W and M each come in two parts: the rounded number, and the
// rest. In bfloat16 the states do too.
#include "ops/recurrence/chunks.cuh"

namespace fusenorm::cuda {
namespace {

constexpr int warps = 8, threads = warps * warp_lanes;
constexpr int slice = 32;  // columns of the values in one step

// One key head of one chunk.
struct Item {
  Chunk chunk;
  int key_head;
};

template <int kKeys>
struct Slice {
  TokenTile<slice> dy, v;
  uint16_t u[2][slice * chunk_tokens], x[2][slice * chunk_tokens];
  uint16_t state[2][slice * kKeys], dstate[2][slice * kKeys];
};

using Pairs = uint16_t[2][2][chunk_tokens * chunk_tokens];  // W and M

template <int kKeys>
struct alignas(16) Stage {
  union {
    Slice<kKeys> inputs;
    Pairs pairs;  // after a head's last slice
  };
  ChunkFactors factors;
  Item item;
};

template <int kKeys>
struct Memory {
  TokenTile<kKeys> q, k;
  float rows[2][2][chunk_tokens];  // two sums for each half and token
  float at_end[warps];             // what the chunk's last state adds to each dg
  Stage<kKeys> stages[2];
};

// A warp's sums for one value head.
template <class Type, int kKeys>
struct HeadSums {
  Sums<Type, kKeys / 2> dq, erasing, writing;
  Sums<Type, chunk_tokens> pairs;  // dY U' in the warps of the first half, and X U' in the others
  RowPair dbeta{};
  float states = 0;  // of S * dS'
};

template <class Type, int kKeys, bool kDelta>
struct Gradients {
  static constexpr bool state_rests = keeps_state_rests<Type> && kDelta;
  using Half = Sums<Type, kKeys / 2>;
  using Head = HeadSums<Type, kKeys>;

  const Recurrence& call;
  Memory<kKeys>& memory;
  int warp;
  // Warps w and w + 4 share a tensor core, so one gets few blocks of a triangle and the other many.
  int half = warp / 4, block = half == 0 ? warp : 7 - warp;
  int top = 16 * block, left = half * kKeys / 2;
  Half dq, dk;  // of the heads so far, and of the last one

  FUSENORM_DEVICE auto own(TokenTile<kKeys>& tile) const {
    return Operand<Type, kKeys / 2>::load(tile.matrix().from(top, left));
  }

  FUSENORM_DEVICE void post(int which, RowPair sums) const {
    FUSENORM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float total = sum_of_lanes<4>(sums.at[i]);
      if (lane_index() % 4 == 0) memory.rows[which][half][top + RowPair::row(i)] = total;
    }
  }

  [[nodiscard]] FUSENORM_DEVICE float posted(int which, int token) const {
    return memory.rows[which][0][token] + memory.rows[which][1][token];
  }

  // This lane's part of the sum of S * dS', from the diagonals of products of blocks.
  [[nodiscard]] FUSENORM_DEVICE float dot_of_states(Slice<kKeys>& stage) const {
    Sums<Type, 16> products;
    FUSENORM_UNROLL
    for (int step = 0; step < slice * kKeys / (16 * 16 * warps); ++step) {
      const auto of = [&](uint16_t* part) {
        return ByPieces<16>{part}.from(16 * (warp + step * warps), 0);
      };
      const auto high = Operand<Type, 16>::load(of(stage.state[0]));
      if constexpr (state_rests) {
        products.add_product(Precise<Type, 16>{high, Operand<Type, 16>::load(of(stage.state[1]))},
                             of(stage.dstate[0]));
      }
      products.add_product(high, of(stage.dstate[state_rests]));
    }
    float sum = 0;
    products.each([&](float value, int j, int i) {
      if (j == i / 2 && products.column(0, i) == RowPair::row(0)) sum += value;
    });
    return sum;
  }

  // 16 columns of a slice. The operands of more would not fit into the registers.
  FUSENORM_DEVICE void add_columns(Head& sums, Slice<kKeys>& stage, int column) const {
    using Rows = Operand<Type, 16>;
    const auto by_key = [&](uint16_t* part) {
      return ByPieces<kKeys>{part}.transposed().from(left, column);
    };
    const auto by_token = [&](uint16_t* part) {
      return ByPieces<chunk_tokens>{part}.transposed().from(0, column);
    };
    const auto own_rows = [&](auto& parts) {
      return Precise<Type, 16>::load(by_token(parts[0]).from(top, 0),
                                     by_token(parts[1]).from(top, 0));
    };
    const auto rows_of = [&](TokenTile<slice>& tile) {
      return Rows::load(tile.matrix().from(top, column));
    };
    sums.dq.add_product(rows_of(stage.dy), by_key(stage.state[0]));
    if constexpr (kDelta) {
      const auto u = own_rows(stage.u);
      sums.writing.add_product(u, by_key(stage.dstate[0]));
      if constexpr (state_rests) sums.writing.add_product(u.high, by_key(stage.dstate[1]));
      const auto x = own_rows(stage.x);
      sums.erasing.add_product(x, by_key(stage.state[0]));
      if (half == 0) {
        const Rows dy = rows_of(stage.dy);
        sums.pairs.add_product(dy, by_token(stage.u[0]));
        sums.pairs.add_product(dy, by_token(stage.u[1]));
        return;
      }
      sums.pairs.add_product(x, by_token(stage.u[0]));
      sums.pairs.add_product(x.high, by_token(stage.u[1]));
      auto whole = Sums<Type, 16>::of(x.high);
      whole.each([&](float& value, int j, int i) { value += x.low.number(j, i); });
      const RowPair dots = whole.dot(rows_of(stage.v));
      sums.dbeta = {{sums.dbeta.at[0] + dots.at[0], sums.dbeta.at[1] + dots.at[1]}};
    } else {
      sums.writing.add_product(rows_of(stage.v), by_key(stage.dstate[0]));
      if (half == 0) sums.pairs.add_product(rows_of(stage.dy), stage.v.matrix().from(0, column));
    }
  }

  FUSENORM_DEVICE void add_slice(Head& sums, Slice<kKeys>& stage) const {
    sums.states += dot_of_states(stage);
    FUSENORM_ROLLED
    for (int column = 0; column < slice; column += 16) add_columns(sums, stage, column);
  }

  // Leaves W or M in shared memory, with the norms of both tokens.
  FUSENORM_DEVICE void share_pairs(Head& sums, const ChunkFactors& factors, Pairs& pairs) const {
    RowPair by_row = RowPair::of((half == 0 ? factors.q_norm : factors.k_norm) + top);
    for (float& factor : by_row.at) factor *= half == 0 ? call.scale : -1.0F;
    FUSENORM_UNROLL
    for (int other = 0; other < 4; ++other) {
      if (other > block) continue;
      Sums<Type, 16> part;
      part.each([&](float& value, int n, int m) {
        const int i = top + RowPair::row(m / 2), j = 16 * other + part.column(n, m);
        const float factor = decay_between(factors, i, j, j + half <= i) * factors.k_norm[j];
        value = sums.pairs.at[2 * other + n][m] * factor * by_row.at[m / 2];
      });
      if (kDelta && half == 1) {
        Sums<Type, 16> overlaps;
        FUSENORM_UNROLL
        for (int d = 0; d < kKeys; d += 32) {
          overlaps.add_product(Operand<Type, 32>::load(memory.k.matrix().from(top, d)),
                               memory.k.matrix().from(16 * other, d));
        }
        part.each(
            [&](float value, int n, int m) { sums.dbeta.at[m / 2] += value * overlaps.at[n][m]; });
        part.scale_rows(RowPair::of(factors.beta + top));
      }
      const auto [high, low] = part.precise();
      high.store(ByPieces<chunk_tokens>{pairs[half][0]}.from(top, 16 * other));
      if (kDelta) low.store(ByPieces<chunk_tokens>{pairs[half][1]}.from(top, 16 * other));
    }
  }

  FUSENORM_DEVICE void add_pairs(Head& sums, Pairs& pairs) const {
    FUSENORM_ROLLED
    for (int other = 0; other < chunk_tokens; other += 16) {
      const auto q = memory.q.matrix().transposed().from(left, other);
      const auto k = memory.k.matrix().transposed().from(left, other);
      const auto block_of = [&](int which, auto view) {
        const auto part = [&](int i) {
          return Operand<Type, 16>::load(
              view(ByPieces<chunk_tokens>{pairs[which][i]}).from(top, other));
        };
        if constexpr (kDelta) {
          return Precise<Type, 16>{part(0), part(1)};
        } else {
          return part(0);
        }
      };
      const auto plain = [](auto matrix) { return matrix; };
      const auto flipped = [](auto matrix) { return matrix.transposed(); };
      if (other <= top) {
        sums.dq.add_product(block_of(0, plain), k);
        if (kDelta) sums.erasing.add_product(block_of(1, plain), k);
      }
      if (other >= top) {
        sums.writing.add_product(block_of(0, flipped), q);
        if (kDelta) sums.writing.add_product(block_of(1, flipped), k);
      }
    }
  }

  FUSENORM_DEVICE void finish_head(Head& sums, Stage<kKeys>& stage, int member) {
    const ChunkFactors& factors = stage.factors;
    sync_block();
    if (half == 0 || kDelta) share_pairs(sums, factors, stage.pairs);
    sums.dq.scale_rows(RowPair::of(factors.q_reads + top));
    sums.writing.scale_rows(RowPair::of(factors.k_writes + top));
    const RowPair kept = sums.writing.dot(own(memory.k));
    if constexpr (kDelta) {
      const RowPair reads = RowPair::of(factors.k_reads + top),
                    beta = RowPair::of(factors.beta + top);
      const RowPair erased = sums.erasing.dot(own(memory.k));
      sums.erasing.scale_rows({{-reads.at[0] * beta.at[0], -reads.at[1] * beta.at[1]}});
      post(1, {{sums.dbeta.at[0] - reads.at[0] * erased.at[0],
                sums.dbeta.at[1] - reads.at[1] * erased.at[1]}});
    }
    const float at_end =
        sum_of_lanes<warp_lanes>(kept.at[0] + kept.at[1] + sums.states * factors.whole_decay);
    if (lane_index() == 0) memory.at_end[warp] = at_end;
    sync_block();

    add_pairs(sums, stage.pairs);
    dq.each([&](float& total, int j, int i) { total += sums.dq.at[j][i]; });
    dk.each([&](float& total, int j, int i) {
      const float erasing = kDelta ? sums.erasing.at[j][i] : -0.0F;
      total = erasing + sums.writing.at[j][i];
      sums.erasing.at[j][i] = erasing - sums.writing.at[j][i];
    });
    const RowPair of_q = sums.dq.dot(own(memory.q)), of_k = sums.erasing.dot(own(memory.k));
    post(0, {{of_q.at[0] + of_k.at[0], of_q.at[1] + of_k.at[1]}});
    sync_block();

    // Four threads add up each token's dg.
    const int token = thread_x() / 4, part = thread_x() % 4;
    float dg = memory.at_end[part] + memory.at_end[part + 4];
    FUSENORM_UNROLL
    for (int i = 0; i < chunk_tokens; i += 4) dg += i + part >= token ? posted(0, i + part) : 0.0F;
    dg = sum_of_lanes<4>(dg);
    const auto [chunk, key_head] = stage.item;
    note_overflow<Type>(call, chunk.sequence, key_head, dg);
    if (token >= chunk.count() || part > static_cast<int>(kDelta)) return;
    const Array& target = part == 0 ? call.dg : call.dbeta;
    target.write(chunk.sequence.row(target, chunk.first + token, key_head * call.group + member),
                 part == 0 ? dg : posted(1, token));
  }

  // Normalising takes away the part of a gradient that points along its row.
  FUSENORM_DEVICE void replace_with_gradient(TokenTile<kKeys>& tile, Half& gradient, int which,
                                             const float* norms) const {
    if (call.normalize) {
      const auto rows = own(tile);
      post(which, gradient.dot(rows));
      sync_block();
      gradient.each([&](float& value, int j, int i) {
        const int token = top + RowPair::row(i / 2);
        value -= rows.number(j, i) * (posted(which, token) * norms[token] * norms[token]);
      });
    }
    gradient.rounded().store(tile.matrix().from(top, left));
  }
};

// Goes through the slices of a block's items, and starts their copies.
template <class Type, int kKeys, bool kDelta>
struct Feeder {
  const Recurrence& call;
  int index, blocks;  // of the item, and how far it is to the next
  Item item{};
  int head = 0, column = 0, place = 0;

  [[nodiscard]] FUSENORM_DEVICE bool has_more() const { return index >= 0; }

  // Skips the empty slots.
  FUSENORM_DEVICE void find_item() {
    for (const int items = call.sequences.slots(chunk_tokens) * call.key_heads; index < items;
         index += blocks) {
      item = {chunk_in(call, index / call.key_heads), index % call.key_heads};
      head = item.key_head * call.group;
      place = index * call.group;
      if (item.chunk.count() > 0) return;
    }
    index = -1;
  }

  FUSENORM_DEVICE void fetch(Memory<kKeys>& memory, Stage<kKeys>& stage) {
    if (!has_more()) return;
    const int64_t row = int64_t{place} * call.value_width + column;
    const Trail &forward = call.forward_trail, &backward = call.backward_trail;
    Slice<kKeys>& inputs = stage.inputs;
    fetch_object<threads>(inputs.state[0], forward.states + row * kKeys);
    fetch_object<threads>(inputs.dstate[0], backward.states + row * kKeys);
    inputs.dy.template fetch<threads>(call.dy, item.chunk, head, column);
    inputs.v.template fetch<threads>(call.v, item.chunk, head, column);
    if constexpr (kDelta) {
      fetch_object<threads>(inputs.u[0], forward.values + row * chunk_tokens);
      fetch_object<threads>(inputs.u[1], forward.rests + row * chunk_tokens);
      fetch_object<threads>(inputs.x[0], backward.values + row * chunk_tokens);
      fetch_object<threads>(inputs.x[1], backward.rests + row * chunk_tokens);
    }
    if constexpr (keeps_state_rests<Type> && kDelta) {
      fetch_object<threads>(inputs.state[1], forward.state_rests + row * kKeys);
      fetch_object<threads>(inputs.dstate[1], backward.state_rests + row * kKeys);
    }
    column += slice;
    if (column < call.value_width) return;

    // This is at least the item's second slice, so the item before is done with q and k.
    if (head == item.key_head * call.group) {
      memory.q.template fetch<threads>(call.q, item.chunk, item.key_head, 0);
      memory.k.template fetch<threads>(call.k, item.chunk, item.key_head, 0);
    }
    fetch_object<threads>(stage.factors, &call.summaries[place].factors);
    if (thread_x() == 0) stage.item = item;
    column = 0;
    ++place;
    if (++head < (item.key_head + 1) * call.group) return;
    index += blocks;
    find_item();
  }
};

template <class Type, int kKeys, bool kDelta>
FUSENORM_KERNEL(threads)
void gradients_kernel(FUSENORM_PARAMETER Recurrence call, FUSENORM_PARAMETER int stage_count,
                      FUSENORM_PARAMETER int blocks) {
  auto& memory = large_shared<Memory<kKeys>>();
  // A head has an even number of slices, so each starts in the first stage and ends in the last.
  const int warp = uniform_warp_index(), slices = call.value_width / slice, ahead = stage_count - 1;
  Stage<kKeys>& last = memory.stages[ahead];
  wait_for_previous_kernel();
  Feeder<Type, kKeys, kDelta> feeder{call, static_cast<int>(block_x()), blocks};
  feeder.find_item();
  if (ahead == 1) feeder.fetch(memory, memory.stages[0]);
  while (feeder.has_more()) {
    Gradients<Type, kKeys, kDelta> gradients{call, memory, warp};
    // No registers are left for the earlier heads' dk. The varying index puts it in local memory.
    alignas(16) float parked[2][kKeys / 16][4];
    FUSENORM_ROLLED
    for (int member = 0;; ++member) {
      HeadSums<Type, kKeys> sums;
      FUSENORM_ROLLED
      for (int step = 0; step < slices; ++step) {
        start_step(stage_count,
                   [&] { feeder.fetch(memory, memory.stages[(step + ahead) & ahead]); });
        gradients.add_slice(sums, memory.stages[step & ahead].inputs);
      }
      gradients.finish_head(sums, last, member);
      if (member > 0)
        gradients.dk.each([&](float& dk, int j, int i) { dk += parked[member % 2][j][i]; });
      if (member + 1 == call.group) break;
      gradients.dk.each([&](float dk, int j, int i) { parked[1 - member % 2][j][i] = dk; });
    }
    sync_block();
    gradients.replace_with_gradient(memory.q, gradients.dq, 0, last.factors.q_norm);
    gradients.replace_with_gradient(memory.k, gradients.dk, 1, last.factors.k_norm);
    sync_block();
    const auto [chunk, key_head] = last.item;
    memory.q.template put<threads>(call.dq, chunk, key_head, 0);
    memory.k.template put<threads>(call.dk, chunk, key_head, 0);
  }
}

}  // namespace

void launch_chunk_gradients(const Recurrence& call, const DeviceScope& device) {
  const int items = call.sequences.slots(chunk_tokens) * call.key_heads;
  const int blocks = smaller(items, device.gpu().multiprocessors);
  with_instance(call, [&]<class Type, int kKeys>() {
    launch_pipelined<Memory<kKeys>>(
        call.delta ? gradients_kernel<Type, kKeys, true> : gradients_kernel<Type, kKeys, false>,
        {.grid_x = static_cast<unsigned>(blocks), .block_x = threads}, call, device, blocks);
  });
}

}  // namespace fusenorm::cuda
