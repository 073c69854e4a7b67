// A mixer's decoding step. Each element of a state is read once into a register, and written once.
// The lanes of a warp lie along the state's last dimension.
#include "ops/gates/plan.hpp"
#include "ops/recurrence/fragments.cuh"

namespace fusenorm::cuda {
namespace {

constexpr int warps = StepPlan::warps, threads = StepPlan::threads, columns = StepPlan::columns;
static_assert(threads >= RecurrenceStep::most_width);

FUSENORM_KERNEL(threads) void conv_step_kernel(FUSENORM_PARAMETER ConvStep call) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t index = int64_t{block_x()} * threads + thread_x(), channels = call.extent.width;
  if (index < call.extent.rows * channels) call.advance(index / channels, index % channels);
}

struct Memory {
  float q[RecurrenceStep::most_width], k[RecurrenceStep::most_width], v[columns];
  float partial[ColumnDots::count][warps][warp_lanes];
};

// A block's share: some columns of one head of one row.
struct Share {
  int row, head, first;
  float* state;

  FUSENORM_DEVICE static Share of(const RecurrenceStep& call) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int index = block_x(), across = block_yz();
    return {index / call.heads, index % call.heads, across * columns, call.state_of(index)};
  }

  // Past their ends they are zeros.
  FUSENORM_DEVICE Gates fetch(const RecurrenceStep& call, Memory& memory) const {
    const int i = thread_x(), key_head = head / call.group;
    const bool is_key = i < call.key_width, is_value = i < columns && first + i < call.value_width;
    const Pending q = is_key ? Pending(call.q, row, key_head, i) : Pending();
    const Pending k = is_key ? Pending(call.k, row, key_head, i) : Pending();
    const Pending v = is_value ? Pending(call.v, row, head, first + i) : Pending();
    const Gates gates = call.gates(row, head);
    memory.q[i] = q.value();
    memory.k[i] = k.value();
    if (i < columns) memory.v[i] = v.value();
    sync_block();
    return gates;
  }
};

// A lane has one column, and a warp every eighth row of the keys.
template <int kWidth>
FUSENORM_KERNEL(threads)
void delta_step_kernel(FUSENORM_PARAMETER RecurrenceStep call) {
  constexpr int rows = kWidth / warps;
  const Share share = Share::of(call);
  Memory& memory = shared<Memory>();
  const int lane = lane_index(), warp = warp_index(), column = share.first + lane;
  const int limit = share.state != nullptr && column < call.value_width ? call.key_width : 0;
  float state[rows];
  FUSENORM_UNROLL
  for (int j = 0; j < rows; ++j) {
    const int d = j * warps + warp;
    state[j] = d < limit ? share.state[d * call.value_width + column] : 0.0F;
  }
  const Gates gates = share.fetch(call, memory);

  ColumnDots sums;
  FUSENORM_UNROLL
  for (int j = 0; j < rows; ++j)
    sums.add(memory.q[j * warps + warp], memory.k[j * warps + warp], state[j]);
  FUSENORM_UNROLL
  for (int i = 0; i < ColumnDots::count; ++i) memory.partial[i][warp][lane] = sums.at[i];
  sync_block();
  FUSENORM_UNROLL
  for (int i = 0; i < ColumnDots::count; ++i) {
    sums.at[i] = 0;
    FUSENORM_UNROLL
    for (int other = 0; other < warps; ++other) sums.at[i] += memory.partial[i][other][lane];
  }
  const auto [y, written] = call.delta_column(gates, sums, memory.v[lane]);
  if (warp == 0 && column < call.value_width)
    call.y.write(call.y.at(share.row, share.head, column), y);
  FUSENORM_UNROLL
  for (int j = 0; j < rows; ++j) {
    const int d = j * warps + warp;
    if (d < limit)
      share.state[d * call.value_width + column] = gates.decay * state[j] + memory.k[d] * written;
  }
}

// The state is transposed. A warp has four columns, and a lane every 32nd row of the keys.
template <int kWidth>
FUSENORM_KERNEL(threads)
void scan_step_kernel(FUSENORM_PARAMETER RecurrenceStep call) {
  constexpr int own = columns / warps, rows = kWidth / warp_lanes;
  const Share share = Share::of(call);
  Memory& memory = shared<Memory>();
  const int lane = lane_index(), first = warp_index() * own;
  const auto element = [&](int c, int j) {
    const int column = share.first + first + c, d = j * warp_lanes + lane;
    const bool exists = share.state != nullptr && column < call.value_width && d < call.key_width;
    return exists ? share.state + (column * call.key_width + d) : nullptr;
  };
  float state[own][rows];
  FUSENORM_UNROLL
  for (int c = 0; c < own; ++c) {
    FUSENORM_UNROLL
    for (int j = 0; j < rows; ++j) state[c][j] = element(c, j) != nullptr ? *element(c, j) : 0.0F;
  }
  const Gates gates = share.fetch(call, memory);

  FUSENORM_UNROLL
  for (int c = 0; c < own; ++c) {
    ColumnDots sums;
    FUSENORM_UNROLL
    for (int j = 0; j < rows; ++j) {
      sums.add(memory.q[j * warp_lanes + lane], memory.k[j * warp_lanes + lane], state[c][j]);
    }
    FUSENORM_UNROLL
    for (int i = 0; i < ColumnDots::of_scan; ++i) sums.at[i] = sum_of_lanes<warp_lanes>(sums.at[i]);
    const auto [y, written] = RecurrenceStep::scan_column(gates, sums, memory.v[first + c]);
    const int column = share.first + first + c;
    if (lane == 0 && column < call.value_width)
      call.y.write(call.y.at(share.row, share.head, column), y);
    FUSENORM_UNROLL
    for (int j = 0; j < rows; ++j) {
      if (float* place = element(c, j))
        *place = gates.decay * state[c][j] + memory.k[j * warp_lanes + lane] * written;
    }
  }
}

LaunchShape shape_of(const StepPlan& plan) {
  return {.grid_x = plan.blocks, .grid_y = plan.blocks_across, .block_x = threads};
}

}  // namespace

void launch_planned(const ConvStep& problem, const StepPlan& plan, const DeviceScope& device) {
  launch(conv_step_kernel, shape_of(plan), device, problem);
}

void launch_planned(const RecurrenceStep& problem, const StepPlan& plan,
                    const DeviceScope& device) {
  constexpr int usual = 128, most = RecurrenceStep::most_width;
  const bool is_usual = problem.key_width <= usual;
  const auto delta = is_usual ? delta_step_kernel<usual> : delta_step_kernel<most>;
  const auto scan = is_usual ? scan_step_kernel<usual> : scan_step_kernel<most>;
  launch(problem.beta ? delta : scan, shape_of(plan), device, problem);
}

}  // namespace fusenorm::cuda
