// A stable counting sort of the slots by their experts.
//
// A block takes one expert, and each of its warps a stretch of the slots. A first pass counts the
// slots that come before the stretch's own, and a second numbers those. Every block thus reads all
// ids twice, from L2: that buys one launch, no atomics and no workspace.
#include "cuda/variant.cuh"
#include "ops/moe/plan.hpp"

namespace fusenorm::cuda {
namespace {

constexpr int batch = 4;  // loads in flight

struct Counts {
  int lower[moe::most_route_warps], own[moe::most_route_warps];
};

// Calls step(slot, its expert) with the whole warp. A slot past the end has the expert -2.
template <class Step>
FUSENORM_DEVICE void for_each_slot(const MoeRoute& problem, Step step) {
  const int warps = static_cast<int>(threads_x()) / warp_lanes;
  const int stretch = divide_up(problem.slots, warps * batch * warp_lanes) * batch * warp_lanes;
  const int first = static_cast<int>(thread_x()) / warp_lanes * stretch;
  const int lane = static_cast<int>(thread_x()) % warp_lanes;
  for (int start = first; start < smaller(first + stretch, problem.slots);
       start += batch * warp_lanes) {
    int experts[batch];
    FUSENORM_UNROLL
    for (int i = 0; i < batch; ++i) {
      const int slot = start + i * warp_lanes + lane;
      const int expert = problem.expert_of(smaller(slot, problem.slots - 1));
      experts[i] = slot < problem.slots ? expert : -2;
    }
    FUSENORM_UNROLL
    for (int i = 0; i < batch; ++i) step(start + i * warp_lanes + lane, experts[i]);
  }
}

FUSENORM_KERNEL(moe::most_route_warps* warp_lanes)
void route_kernel(FUSENORM_PARAMETER MoeRoute problem) {
  const int mine = static_cast<int>(block_yz());
  const unsigned warp = thread_x() / warp_lanes, lane = thread_x() % warp_lanes;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (mine >= problem.experts) return;

  int lower = 0, own = 0;
  for_each_slot(problem, [&](int, int expert) {
    lower += count_bits(ballot(expert >= 0 && expert < mine));
    own += count_bits(ballot(expert == mine));
  });
  Counts& counts = shared<Counts>();
  if (lane == 0) {
    counts.lower[warp] = lower;
    counts.own[warp] = own;
  }
  sync_block();
  int next = 0, end = 0;
  for (unsigned other = 0; other < threads_x() / warp_lanes; ++other) {
    next += counts.lower[other] + (other < warp ? counts.own[other] : 0);
    end += counts.lower[other] + counts.own[other];
  }
  if (thread_x() == 0) problem.ends[mine] = end;
  if (own == 0 && mine != 0) return;

  for_each_slot(problem, [&](int slot, int expert) {
    const uint32_t matches = ballot(expert == mine);
    if (expert == mine) problem.rows[slot] = next + count_bits(matches & ((1U << lane) - 1));
    if (expert == -1 && mine == 0) problem.rows[slot] = -1;
    next += count_bits(matches);
  });
}

}  // namespace

void launch_planned(const MoeRoute& problem, const Plan& plan, const DeviceScope& device) {
  launch(route_kernel, plan.shape(), device, problem);
}

}  // namespace fusenorm::cuda
