// Attention of one new token over a cache.
//
// A team of blocks serves the query heads of one key head. The tokens are cut into tiles, counted
// back from the new one, and dealt to the team's warps in turn, so any length is spread evenly. The
// warps' unfinished softmaxes are merged in a fixed order: first within each block, and then within
// the cluster or by a second kernel.
#include "cuda/inbox.cuh"
#include "ops/decode_attention/walks.cuh"

namespace fusenorm::cuda {
namespace decode {
namespace {

// Four columns of a head's unfinished softmax.
struct Merged {
  Quad sums{};
  float top = DecodeAttention::no_top, total = 0;
};

// Merges `count` partials that lie `stride` quads apart. The loops have a fixed length, so that all
// their loads are in flight together.
template <int kMost>
FUSENORM_DEVICE Merged merge(const Quad* partials, int stride, int count, int quad, int quads) {
  Merged merged;
  FUSENORM_UNROLL
  for (int i = 0; i < kMost; ++i)
    merged.top = fmaxf(merged.top, partials[smaller(i, count - 1) * stride + quads].at[0]);
  FUSENORM_UNROLL
  for (int i = 0; i < kMost; ++i) {
    const Quad* partial = partials + smaller(i, count - 1) * stride;
    const Quad sums = partial[quad], softmax = partial[quads];
    const float fading = i < count ? Math::exp2(softmax.at[0] - merged.top) : 0.0F;
    merged.total = fmaf(softmax.at[1], fading, merged.total);
    FUSENORM_UNROLL
    for (int j = 0; j < 4; ++j) merged.sums.at[j] = fmaf(sums.at[j], fading, merged.sums.at[j]);
  }
  return merged;
}

FUSENORM_DEVICE void finish(const DecodeAttention& problem, DType dtype, int row, int head,
                            int quad, const Merged& merged) {
  const Heads& sinks = problem.sinks;
  const float sink = sinks.data == nullptr
                         ? -INFINITY
                         : widened(load_bits(sinks.at(0, head, 0), sinks.dtype), sinks.dtype);
  const float factor = Logits<Math>::normaliser(merged.top, merged.total, sink);
  const Stream& out = problem.out;
  char* start = out.data + (row * problem.key_heads * problem.group + head) * out.row_stride;
  FUSENORM_UNROLL
  for (int j = 0; j < 4; ++j)
    store_number(start + (4 * quad + j) * size_of(dtype), dtype, merged.sums.at[j] * factor);
}

// Where the blocks of a team leave a head's partials for the second kernel.
FUSENORM_DEVICE Quad* left_for_later(const DecodeAttention& problem, const Plan& plan, int head) {
  return reinterpret_cast<Quad*>(problem.workspace) +
         head * plan.blocks * partial_quads(problem.width);
}

FUSENORM_DEVICE Team team_of(const DecodeAttention& problem, int index) {
  const int each = teams_of_group(problem.group), done = index % each * team_heads;
  const int row = index / each / problem.key_heads, key_head = index / each % problem.key_heads;
  return {row, key_head, key_head * problem.group + done,
          smaller(+team_heads, problem.group - done)};
}

// The first warps bring the queries, so the last ones take the other first steps at the same time.
FUSENORM_DEVICE unsigned from_last() { return threads_x() - 1 - thread_x(); }

// The new token's key and value, on their way to the cache. A block has at least 128 threads.
struct NewToken {
  static constexpr int each = DecodeAttention::most_width / 128;
  uint32_t key[each] = {}, value[each] = {};

  FUSENORM_DEVICE void load(const DecodeAttention& problem, const Team& team) {
    FUSENORM_UNROLL
    for (int i = 0; i < each; ++i) {
      const int column = from_last() + i * threads_x();
      if (column >= problem.width) continue;
      key[i] = load_bits(problem.k.at(team.row, team.key_head, column), problem.k.dtype);
      value[i] = load_bits(problem.v.at(team.row, team.key_head, column), problem.v.dtype);
    }
  }

  FUSENORM_DEVICE void store(const DecodeAttention& problem, DType dtype,
                             const History& history) const {
    FUSENORM_UNROLL
    for (int i = 0; i < each; ++i) {
      const int column = from_last() + i * threads_x(), at = column * size_of(dtype);
      if (column >= problem.width) continue;
      store_number(history.key + at, dtype, widened(key[i], problem.k.dtype));
      store_number(history.value + at, dtype, widened(value[i], problem.v.dtype));
    }
  }
};

template <class Walk>
struct Storage {
  static constexpr int pitch = partial_quads(Walk::width);

  Quad of_warps[Walk::warps][team_heads][pitch];
  // Block b of a cluster finishes the heads b, b + blocks, and so on, and has a row from each block
  // for each of them.
  Quad of_blocks[team_heads][pitch];
  typename Walk::Queries queries;
  Whereabouts whereabouts;
  Inbox inbox;
};

// Merges the team's partials. `placed` is false if the cache had no slot for the new token.
template <class Walk>
FUSENORM_DEVICE void conclude(const DecodeAttention& problem, const Plan& plan, const Team& team,
                              bool placed, Storage<Walk>& storage) {
  constexpr int pitch = Storage<Walk>::pitch, most_quads = Walk::width / 4;
  const int quads = problem.width / 4, block = block_x(), last = plan.blocks - 1;
  const int shift = count_bits(last), own_heads = (team.heads + last - block) >> shift;
  const auto each_quad = [&](int heads, auto function) {
    FUSENORM_ROLLED
    for (int item = thread_x(); item < heads * most_quads; item += threads_x()) {
      if (item % most_quads < quads) function(item / most_quads, item % most_quads);
    }
  };
  if (plan.clustered) expect_quads(storage.inbox, own_heads * plan.blocks * (quads + 1));
  each_quad(team.heads, [&](int head, int quad) {
    Merged merged =
        merge<Walk::warps>(storage.of_warps[0][head], team_heads * pitch, plan.warps, quad, quads);
    if (!placed) merged.total = NAN;
    const Quad softmax{{merged.top, merged.total}};
    if (plan.blocks == 1) {
      finish(problem, Walk::dtype(problem), team.row, team.first_head + head, quad, merged);
    } else if (plan.clustered) {
      Quad* partial = storage.of_blocks[(head & ~last) + block];
      send_quad(storage.inbox, head & last, partial[quad].at, merged.sums.at);
      if (quad == 0) send_quad(storage.inbox, head & last, partial[quads].at, softmax.at);
    } else {
      const int first = team.row * problem.key_heads * problem.group + team.first_head;
      Quad* partial = left_for_later(problem, plan, first + head) + block * (quads + 1);
      partial[quad] = merged.sums;
      if (quad == 0) partial[quads] = softmax;
    }
  });
  if (!plan.clustered) return;
  await_quads(storage.inbox);
  each_quad(own_heads, [&](int turn, int quad) {
    const Quad* partials = storage.of_blocks[turn << shift];
    finish(problem, Walk::dtype(problem), team.row, team.first_head + (turn << shift) + block, quad,
           merge<largest_cluster>(partials, pitch, plan.blocks, quad, quads));
  });
}

template <class Walk>
FUSENORM_KERNEL(Walk::bound)
void attention_kernel(FUSENORM_PARAMETER DecodeAttention problem, FUSENORM_PARAMETER Plan plan) {
  if (block_yz() >= plan.teams) return;
  auto& storage = shared<Storage<Walk>>();
  if (plan.clustered) open_inbox(storage.inbox);
  const Team team = team_of(problem, block_yz());
  const int warp = Lane{}.warp;
  Share share{.first = (warp * plan.blocks + static_cast<int>(block_x())) * Walk::tile,
              .step = plan.warps * plan.blocks * Walk::tile};
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Only a team's first block reads the new token's slot, so it writes the slot first. The teams of
  // a large group all write the same bits there.
  NewToken token;
  const bool writes = block_x() == 0 && problem.has_new_token();
  if (writes) token.load(problem, team);
  // One warp reads for the block, since thousands of reads of one address would queue up in L2.
  if (from_last() < Whereabouts::count) problem.read(storage.whereabouts, from_last(), team.row);
  Walk::stage(problem, team, storage.queries);
  sync_block();
  share.history = problem.history(storage.whereabouts, team.row, team.key_head);
  const bool placed = share.history.key != nullptr;
  if (writes) {
    if (placed) token.store(problem, Walk::cache_dtype(problem), share.history);
    sync_block();
  }
  Walk::attend(problem, team, share, storage.queries, storage.of_warps[warp]);
  sync_block();
  conclude(problem, plan, team, placed, storage);
}

// A block for each query head of each row.
FUSENORM_KERNEL(DecodeAttention::most_width / 4)
void merge_kernel(FUSENORM_PARAMETER DecodeAttention problem, FUSENORM_PARAMETER Plan plan) {
  const int heads = problem.key_heads * problem.group, index = block_yz();
  const int quads = problem.width / 4, quad = thread_x();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (quad >= quads) return;
  finish(problem, problem.out.dtype, index / heads, index % heads, quad,
         merge<most_blocks>(left_for_later(problem, plan, index), quads + 1, plan.blocks, quad,
                            quads));
}

using Kernel = void (*)(DecodeAttention, Plan);

template <class Type>
Kernel on_tensor_cores(const DecodeAttention& problem, int width) {
  if (problem.bias != nullptr) return attention_kernel<TensorWalk<Type, Type, 64, true>>;
  if (problem.cache_dtype == DType::float32)
    return attention_kernel<TensorWalk<Type, Float32, 128>>;
  if (width == 64) return attention_kernel<TensorWalk<Type, Type, 64>>;
  if (width == 128) return attention_kernel<TensorWalk<Type, Type, 128>>;
  return attention_kernel<TensorWalk<Type, Type, 256>>;
}

Kernel kernel_for(const DecodeAttention& problem, const Plan& plan) {
  if (plan.width == 0) return attention_kernel<PlainWalk>;
  return problem.out.dtype == DType::bfloat16 ? on_tensor_cores<BFloat16>(problem, plan.width)
                                              : on_tensor_cores<Float16>(problem, plan.width);
}

}  // namespace
}  // namespace decode

void launch_planned(const DecodeAttention& problem, const decode::Plan& plan,
                    const DeviceScope& device) {
  const Plan teams{{.warps = plan.warps,
                    .segments = plan.blocks,
                    .row_blocks = plan.teams,
                    .clustered = plan.clustered}};
  launch(decode::kernel_for(problem, plan), teams.shape(), device, problem, plan);
  if (plan.blocks == 1 || plan.clustered) return;
  const LaunchShape heads{.grid_y = static_cast<unsigned>(problem.extent.rows * problem.group),
                          .block_x = DecodeAttention::most_width / 4};
  launch(decode::merge_kernel, heads, device, problem, plan);
}

}  // namespace fusenorm::cuda
