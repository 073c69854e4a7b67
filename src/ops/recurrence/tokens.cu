// The recurrence token by token, by the walks in tokens.hpp: for float32, for widths that the other
// kernels lack, and after an overflow. A block keeps 32 columns of a state in shared memory.
#include "ops/recurrence/fragments.cuh"
#include "ops/recurrence/plan.hpp"
#include "ops/recurrence/tokens.hpp"

namespace fusenorm::cuda {
namespace {

constexpr int warps = 4, threads = warps * warp_lanes;

struct Block {
  static constexpr int columns = warp_lanes;
  // The odd pitch lets threads walk along rows, as well as down columns, without bank conflicts.
  struct Memory : TokenMemory<columns, columns + 1> {
    float partial[warps][warp_lanes];
  };

  Memory& memory;
  int rows;

  template <class Step>
  FUSENORM_DEVICE void each(int count, Step step) const {
    for (int i = thread_x(); i < count; i += threads) step(i);
    sync_block();
  }

  template <class Source, class Use>
  FUSENORM_DEVICE void fill(int count, Source source, Use use) const {
    constexpr int batch = 16;  // loads that are in flight together
    for (int first = thread_x(); first < count; first += batch * threads) {
      float values[batch];
      FUSENORM_UNROLL
      for (int j = 0; j < batch; ++j)
        values[j] = first + j * threads < count ? source(first + j * threads) : 0.0F;
      FUSENORM_UNROLL
      for (int j = 0; j < batch; ++j) {
        if (first + j * threads < count) use(first + j * threads, values[j]);
      }
    }
    sync_block();
  }

  // Each warp finds the whole sum for itself.
  template <class Term>
  [[nodiscard]] FUSENORM_DEVICE float sum(int count, Term term) const {
    float total = 0;
    for (int i = lane_index(); i < count; i += warp_lanes) total += term(i);
    total = sum_of_lanes<warp_lanes>(total);
    sync_block();
    return total;
  }

  FUSENORM_DEVICE float dot(int count, const float* a, const float* b) const {
    return sum(count, [&](int i) { return a[i] * b[i]; });
  }

  FUSENORM_DEVICE void fetch(const Array& array, const char* row, int count, float* to) const {
    each(count, [&](int i) { to[i] = array.read(row + i * array.strides[3]); });
  }

  FUSENORM_DEVICE void read(const float* x, float* y) const {
    float total = 0;
    for (int d = warp_index(); d < rows; d += warps)
      total = fmaf(x[d], memory.state[d][lane_index()], total);
    memory.partial[warp_index()][lane_index()] = total;
    sync_block();
    const auto& parts = memory.partial;
    each(columns, [&](int i) { y[i] = (parts[0][i] + parts[1][i]) + (parts[2][i] + parts[3][i]); });
  }

  template <class Use>
  FUSENORM_DEVICE void read_rows(const float* y, Use use) const {
    each(rows, [&](int d) {
      float total = 0;
      for (int i = 0; i < columns; ++i) total = fmaf(y[i], memory.state[d][i], total);
      use(d, total);
    });
  }

  FUSENORM_DEVICE void update(float decay, const float* x, const float* y) const {
    const float term = y[lane_index()];
    for (int d = warp_index(); d < rows; d += warps) {
      float& element = memory.state[d][lane_index()];
      element = fmaf(x[d], term, decay * element);
    }
    sync_block();
  }
};

FUSENORM_DEVICE Block start_block(const Recurrence& call) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  return {shared<Block::Memory>(), call.key_width};
}

FUSENORM_KERNEL(threads) void tokens_forward_kernel(FUSENORM_PARAMETER Recurrence call) {
  Block block = start_block(call);
  const int key_row = block_x() / call.group;
  if (call.chunked && call.overflows[key_row] == 0) return;
  TokenWalk<Block>(block, call, block_x(), block_yz() * Block::columns).forward();
}

// One block takes all the columns in turn, since their gradients add up.
FUSENORM_KERNEL(threads) void tokens_backward_kernel(FUSENORM_PARAMETER Recurrence call) {
  Block block = start_block(call);
  for (int first = 0; first < call.value_width; first += Block::columns)
    TokenWalk<Block>(block, call, block_x(), first).backward();
}

FUSENORM_KERNEL(threads) void tokens_totals_kernel(FUSENORM_PARAMETER Recurrence call) {
  Block block = start_block(call);
  write_totals(block, call, block_x());
}

// After the chunked path: the whole backward pass of one key head of a sequence, if it overflowed.
FUSENORM_KERNEL(threads) void tokens_again_kernel(FUSENORM_PARAMETER Recurrence call) {
  Block block = start_block(call);
  const int key_row = block_x();
  if (call.overflows[key_row] == 0) return;
  for (int row = key_row * call.group; row < (key_row + 1) * call.group; ++row) {
    for (int first = 0; first < call.value_width; first += Block::columns)
      TokenWalk<Block>(block, call, row, first).backward();
  }
  const Sequence sequence = call.sequences[key_row / call.key_heads];
  const int start = sequence.batch * call.sequences.tokens + sequence.start;
  for (int token = start; token < start + sequence.length; ++token)
    write_totals(block, call, token * call.key_heads + key_row % call.key_heads);
}

}  // namespace

void launch_planned(const Recurrence& problem, RecurrencePlan plan, const DeviceScope& device) {
  if (plan.one_step) return launch_step(problem, device);
  if (plan.chunked) {
    launch_summaries(problem, device);
    launch_walks(problem, plan, device);
    if (problem.backward) launch_chunk_gradients(problem, device);
    if (problem.overflows == nullptr) return;
  }
  const auto rows = static_cast<unsigned>(problem.extent.rows);
  if (!problem.backward) {
    const unsigned parts = divide_up(problem.value_width, +Block::columns);
    launch(tokens_forward_kernel, {.grid_x = rows, .grid_y = parts, .block_x = threads}, device,
           problem);
  } else if (plan.chunked) {
    launch(tokens_again_kernel, {.grid_x = rows / problem.group, .block_x = threads}, device,
           problem);
  } else {
    launch(tokens_backward_kernel, {.grid_x = rows, .block_x = threads}, device, problem);
  }
}

void launch_planned(const RecurrenceTotals& problem, RecurrencePlan /*plan*/,
                    const DeviceScope& device) {
  const LaunchShape shape{.grid_x = static_cast<unsigned>(problem.extent.rows), .block_x = threads};
  launch(tokens_totals_kernel, shape, device, problem.call);
}

}  // namespace fusenorm::cuda
