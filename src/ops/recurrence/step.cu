// A decoding step: one token for each sequence. The state passes through registers once, and all of
// a block's loads are in flight together. A block takes 32 columns of one state.
#include "ops/recurrence/fragments.cuh"
#include "ops/recurrence/plan.hpp"

namespace fusenorm::cuda {
namespace {

constexpr int threads = RecurrencePlan::most_step_keys, warps = threads / warp_lanes;
constexpr int across = 8, columns = 4 * across;  // a thread has four columns
constexpr int down = threads / across, rows = RecurrencePlan::most_step_keys / down;

using Quad = Packet<Float32, 4>;

struct alignas(16) Columns {
  float at[4];
};

struct Memory {
  Columns partial[2][warps][across];
  float q[threads], k[threads];
  float squares[2][warps];
};

// x @ state, for this thread's columns.
FUSENORM_DEVICE Columns read(const float* x, const Quad (&state)[rows],
                             Columns (&partial)[warps][across]) {
  Columns sums{};
  FUSENORM_UNROLL
  for (int i = 0; i < 4; ++i) {
    float& sum = sums.at[i];
    FUSENORM_UNROLL
    for (int j = 0; j < rows; ++j)
      sum = fmaf(x[thread_x() / across + j * down], state[j].at(i), sum);
    sum += shuffle_xor(sum, across);
    sum += shuffle_xor(sum, 2 * across);
  }
  if (lane_index() < across) partial[warp_index()][lane_index()] = sums;
  sync_block();
  FUSENORM_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto of = [&](int warp) { return partial[warp][thread_x() % across].at[i]; };
    sums.at[i] = (of(0) + of(1)) + (of(2) + of(3));
  }
  return sums;
}

// Each thread brings one number of q and of k. Leaves them in shared memory, ready to multiply.
FUSENORM_DEVICE void share(const Recurrence& call, float q, float k, Memory& memory) {
  if (call.normalize) {
    const float of_q = sum_of_lanes<warp_lanes>(q * q), of_k = sum_of_lanes<warp_lanes>(k * k);
    if (lane_index() < 2)
      memory.squares[lane_index()][warp_index()] = lane_index() == 0 ? of_q : of_k;
    sync_block();
    const auto norm = [](const float* parts) {
      return 1.0F / sqrtf((parts[0] + parts[1]) + (parts[2] + parts[3]) + Recurrence::eps);
    };
    q *= norm(memory.squares[0]);
    k *= norm(memory.squares[1]);
  }
  memory.q[thread_x()] = q * call.scale;
  memory.k[thread_x()] = k;
  sync_block();
}

// What a thread needs of the token. Its type is chosen outside, so that no load waits for another.
struct Token {
  float q = 0, k = 0;
  Columns v{};
};

template <class Type>
FUSENORM_DEVICE Token fetch_token(const Recurrence& call, int batch, int head, int column) {
  const auto number = [&](const Array& array, int of, int at, int width) {
    return read_number(Type{}, array.at(batch, 0, of, smaller(at, width - 1)));
  };
  Token token;
  token.q = number(call.q, head / call.group, thread_x(), call.key_width);
  token.k = number(call.k, head / call.group, thread_x(), call.key_width);
  FUSENORM_UNROLL
  for (int i = 0; i < 4; ++i) token.v.at[i] = number(call.v, head, column + i, call.value_width);
  if (static_cast<int>(thread_x()) >= call.key_width) token.q = token.k = 0;
  return token;
}

FUSENORM_KERNEL(threads) void step_kernel(FUSENORM_PARAMETER Recurrence call) {
  auto& memory = shared<Memory>();
  let_next_kernel_start();
  const int parts = divide_up(call.value_width, +columns), row = block_x() / parts;
  const int batch = row / call.heads, head = row % call.heads;
  const int top = thread_x() / across,
            column = block_x() % parts * columns + thread_x() % across * 4;
  const auto exists = [&](int j) {
    return top + j * down < call.key_width && column < call.value_width;
  };
  wait_for_previous_kernel();
  Quad state[rows];
  const char* from = call.state.at(batch, head, top, column);
  FUSENORM_UNROLL
  for (int j = 0; j < rows; ++j, from += down * call.state.strides[2])
    load_16_bytes<Reuse::once>(from, call.state && exists(j), state[j].words);
  const char *g = call.g.at(batch, 0, head), *rate = call.delta ? call.beta.at(batch, 0, head) : g;
  prefetch_to_l2(g);
  prefetch_to_l2(rate);
  const DType dtype = call.q.dtype;
  const Token token = dtype == DType::bfloat16  ? fetch_token<BFloat16>(call, batch, head, column)
                      : dtype == DType::float16 ? fetch_token<Float16>(call, batch, head, column)
                                                : fetch_token<Float32>(call, batch, head, column);
  const float decay = expf(call.g.read(g)), beta = call.delta ? call.beta.read(rate) : 1.0F;
  share(call, token.q, token.k, memory);

  Columns written = token.v;
  if (call.delta) {
    const Columns recalled = read(memory.k, state, memory.partial[0]);
    FUSENORM_UNROLL
    for (int i = 0; i < 4; ++i) written.at[i] = beta * (written.at[i] - decay * recalled.at[i]);
  }
  char* to = call.final_state.at(batch, head, top, column);
  FUSENORM_UNROLL
  for (int j = 0; j < rows; ++j, to += down * call.final_state.strides[2]) {
    if (!exists(j)) continue;
    const auto updated = [&](int i) {
      return fmaf(memory.k[top + j * down], written.at[i], decay * state[j].at(i));
    };
    state[j].set_pair(0, updated(0), updated(1));
    state[j].set_pair(2, updated(2), updated(3));
    if (call.final_state) state[j].store(to, 0);
  }
  const Columns y = read(memory.q, state, memory.partial[1]);
  if (top >= 4 || column >= call.value_width) return;
  const float own = top == 0 ? y.at[0] : top == 1 ? y.at[1] : top == 2 ? y.at[2] : y.at[3];
  call.y.write(call.y.at(batch, 0, head, column + top), own);
}

}  // namespace

void launch_step(const Recurrence& call, const DeviceScope& device) {
  const int64_t blocks = call.extent.rows * divide_up(call.value_width, +columns);
  launch(step_kernel, {.grid_x = static_cast<unsigned>(blocks), .block_x = threads}, device, call);
}

}  // namespace fusenorm::cuda
