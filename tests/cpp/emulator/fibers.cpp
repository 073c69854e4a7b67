#include "fibers.hpp"

#include <ucontext.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

// Null unless AddressSanitizer is linked in.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
__attribute__((weak, visibility("default"))) void __sanitizer_start_switch_fiber(void**,
                                                                                 const void*,
                                                                                 std::size_t);
__attribute__((weak, visibility("default"))) void __sanitizer_finish_switch_fiber(void*,
                                                                                  const void**,
                                                                                  std::size_t*);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace fusenorm::emulator {
namespace {

constexpr std::size_t stack_bytes = 128 << 10;
constexpr std::size_t shared_bytes = 48 << 10;
constexpr unsigned warp_lanes = 32;

[[noreturn]] void fail(const char* reason) {
  std::fprintf(stderr, "CUDA emulator: %s\n", reason);
  std::abort();
}

// A place to resume. swapcontext would make a system call for every switch, and at the C library's
// longjmp AddressSanitizer would forget what it knows about the stack.
struct Resumable {
  void* registers[5] = {};
  const void* stack = nullptr;
  std::size_t stack_size = 0;
};

void announce_switch(const Resumable& to, void** fake_stack) {
  if (__sanitizer_start_switch_fiber == nullptr) return;
  __sanitizer_start_switch_fiber(fake_stack, to.stack, to.stack_size);
}

void confirm_switch(void* fake_stack, Resumable* from) {
  if (__sanitizer_finish_switch_fiber == nullptr) return;
  __sanitizer_finish_switch_fiber(fake_stack, from != nullptr ? &from->stack : nullptr,
                                  from != nullptr ? &from->stack_size : nullptr);
}

__attribute__((noinline, no_sanitize_address)) void resume(Resumable& to) {
  __builtin_longjmp(to.registers, 1);
}

// Called through a pointer, or the compiler would see that it never returns and tell the sanitizer.
void (*volatile const jump)(Resumable&) = resume;

__attribute__((noinline, no_sanitize_address)) void switch_to(Resumable& from, Resumable& to) {
  void* fake_stack = nullptr;
  announce_switch(to, &fake_stack);
  if (__builtin_setjmp(from.registers) == 0) jump(to);
  confirm_switch(fake_stack, nullptr);
}

struct Barrier {
  unsigned expected = 0, arrived = 0, generation = 0;
};

struct Warp {
  Barrier barrier{warp_lanes};
  std::array<std::array<float, warp_lanes>, 2> posted{};
};

struct Block {
  Barrier barrier;
  std::vector<char> shared = std::vector<char>(shared_bytes, '\xFF');
};

struct Fiber {
  Resumable state;
  std::unique_ptr<char[]> stack;
  Place place{};
  unsigned lane = 0;
  Warp* warp = nullptr;
  Block* block = nullptr;
  const Barrier* waiting_at = nullptr;
  unsigned waiting_since = 0;
  bool done = false;

  [[nodiscard]] bool can_run() const {
    return !done && (waiting_at == nullptr || waiting_at->generation != waiting_since);
  }
};

struct Machine {
  std::mutex one_launch;
  Resumable scheduler;
  std::vector<std::unique_ptr<Fiber>> fibers;  // kept from launch to launch
  Fiber* running = nullptr;
  const std::function<void()>* kernel = nullptr;
  std::vector<Block> blocks;
  Barrier cluster;
  std::map<const void*, std::size_t> shared_offsets;
  std::size_t shared_used = 0;
} machine;

void fiber_main() {
  confirm_switch(nullptr, &machine.scheduler);
  Fiber& self = *machine.running;
  while (true) {
    switch_to(self.state, machine.scheduler);
    (*machine.kernel)();
    self.done = true;
  }
}

void add_fiber() {
  Fiber& fiber = *machine.fibers.emplace_back(std::make_unique<Fiber>());
  fiber.stack = std::make_unique_for_overwrite<char[]>(stack_bytes);
  fiber.state.stack = fiber.stack.get();
  fiber.state.stack_size = stack_bytes;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = stack_bytes};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  machine.running = &fiber;
  void* fake_stack = nullptr;
  announce_switch(fiber.state, &fake_stack);
  if (__builtin_setjmp(machine.scheduler.registers) == 0) setcontext(&context);
  confirm_switch(fake_stack, nullptr);
}

void wait_at(Barrier& barrier) {
  Fiber& self = *machine.running;
  self.waiting_at = &barrier;
  self.waiting_since = barrier.generation;
  if (++barrier.arrived == barrier.expected) {
    barrier.arrived = 0;
    ++barrier.generation;
  }
  switch_to(self.state, machine.scheduler);
  self.waiting_at = nullptr;
}

// Runs one warp until all its lanes wait for other warps. Returns whether any lane ran.
bool run_warp(unsigned first) {
  bool any = false;
  for (bool ran = true; ran; any = any || ran) {
    ran = false;
    for (unsigned index = first; index < first + warp_lanes; ++index) {
      machine.running = machine.fibers[index].get();
      if (!machine.running->can_run()) continue;
      switch_to(machine.scheduler, machine.running->state);
      ran = true;
    }
  }
  return any;
}

void run_cluster(const cuda::LaunchShape& shape, unsigned first_block, unsigned blocks,
                 unsigned block_yz) {
  const unsigned block_threads = shape.block_x * shape.block_y;
  const unsigned threads = blocks * block_threads;
  while (machine.fibers.size() < threads) add_fiber();
  std::vector<Warp> warps(threads / warp_lanes);
  machine.blocks.assign(blocks, Block{{block_threads}});
  machine.cluster = {threads};
  for (unsigned index = 0; index < threads; ++index) {
    Fiber& fiber = *machine.fibers[index];
    const unsigned thread = index % block_threads;
    fiber.place = {thread % shape.block_x, thread / shape.block_x, shape.block_x,
                   first_block + index / block_threads, block_yz};
    fiber.lane = index % warp_lanes;
    fiber.warp = &warps[index / warp_lanes];
    fiber.block = &machine.blocks[index / block_threads];
    fiber.done = false;
  }
  for (bool ran = true; ran;) {
    ran = false;
    for (unsigned first = 0; first < threads; first += warp_lanes) ran = run_warp(first) || ran;
  }
  for (unsigned index = 0; index < threads; ++index) {
    if (!machine.fibers[index]->done) fail("some threads wait at a barrier that others skipped");
  }
}

}  // namespace

void run_grid(const cuda::LaunchShape& shape, const std::function<void()>& kernel) {
  const unsigned threads = shape.block_x * shape.block_y;
  if (threads == 0 || threads > 1024 || threads % warp_lanes != 0) fail("bad block size");
  if (shape.grid_y > 65535 || shape.grid_z > 65535) fail("bad grid size");
  if (shape.clustered && shape.grid_x > gpu().largest_cluster) fail("bad cluster size");
  const std::lock_guard lock(machine.one_launch);
  machine.kernel = &kernel;
  machine.shared_offsets.clear();
  machine.shared_used = 0;
  const unsigned blocks = shape.clustered ? shape.grid_x : 1;
  for (unsigned yz = 0; yz < shape.grid_y * shape.grid_z; ++yz) {
    for (unsigned x = 0; x < shape.grid_x; x += blocks) run_cluster(shape, x, blocks, yz);
  }
}

const Place& place() { return machine.running->place; }
unsigned lane() { return machine.running->lane; }

float exchange(float value, unsigned source_lane) {
  Warp& warp = *machine.running->warp;
  // Lanes leave a shuffle one by one, so the next shuffle must post elsewhere.
  auto& posted = warp.posted[warp.barrier.generation % 2];
  posted[lane()] = value;
  wait_at(warp.barrier);
  return posted.at(source_lane);
}

void sync_block() { wait_at(machine.running->block->barrier); }
void sync_cluster() { wait_at(machine.cluster); }

void* shared_memory(const void* key, std::size_t bytes) {
  const auto [entry, added] = machine.shared_offsets.try_emplace(key, machine.shared_used);
  if (added) machine.shared_used += round_up(static_cast<int64_t>(bytes), 16);
  if (machine.shared_used > shared_bytes) fail("too much shared memory");
  return machine.running->block->shared.data() + entry->second;
}

void* in_block(void* local, unsigned rank) {
  const auto offset = static_cast<char*>(local) - machine.running->block->shared.data();
  return machine.blocks.at(rank).shared.data() + offset;
}

}  // namespace fusenorm::emulator
