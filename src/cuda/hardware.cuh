// Everything that only a GPU can do. Kernels reach the hardware through this header alone, so that
// the tests can swap it for one that runs each thread as a fiber.
#pragma once

#include <cuda_runtime.h>

#include "core/formats.hpp"
#include "cuda/device.hpp"

#define FUSENORM_DEVICE __device__ __forceinline__
#define FUSENORM_CALLED __device__ __noinline__
#define FUSENORM_KERNEL(most_threads) __global__ __launch_bounds__(most_threads, 1)
#define FUSENORM_PARAMETER const __grid_constant__
#define FUSENORM_UNROLL _Pragma("unroll")

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "fusenorm needs compute capability 8.0 or later"
#endif

namespace fusenorm::cuda {

// Launching

void launch_erased(const void* kernel, const LaunchShape& shape, const DeviceScope& device,
                   void** arguments);

template <class... Arguments>
void launch(void (*kernel)(Arguments...), const LaunchShape& shape, const DeviceScope& device,
            const Arguments&... arguments) {
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  launch_erased(reinterpret_cast<const void*>(kernel), shape, device, pointers);
}

// Every kernel may start while the one before it still runs, and must touch no global memory
// before this returns.
FUSENORM_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FUSENORM_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Threads

FUSENORM_DEVICE unsigned thread_x() { return threadIdx.x; }
FUSENORM_DEVICE unsigned thread_y() { return threadIdx.y; }
FUSENORM_DEVICE unsigned threads_x() { return blockDim.x; }
FUSENORM_DEVICE unsigned block_x() { return blockIdx.x; }
FUSENORM_DEVICE unsigned block_yz() { return blockIdx.z * gridDim.y + blockIdx.y; }

FUSENORM_DEVICE void assume(bool fact) { __builtin_assume(fact); }

FUSENORM_DEVICE float shuffle_xor(float value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

// The value of the `source`th lane in this lane's aligned run of `run` lanes.
FUSENORM_DEVICE float shuffle_from(float value, int source, int run) {
  return __shfl_sync(~0U, value, source, run);
}

// The last lane of a warp gets its own value.
FUSENORM_DEVICE uint32_t shuffle_from_next(uint32_t value) {
  return __shfl_down_sync(~0U, value, 1);
}

// A bit for each lane of the warp.
FUSENORM_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }
FUSENORM_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }

FUSENORM_DEVICE void sync_block() { __syncthreads(); }

// The block's one shared object of this type, uninitialised.
template <class Storage>
FUSENORM_DEVICE Storage& shared() {
  __shared__ Storage storage;
  return storage;
}

// How the blocks of a cluster hand each other a value or two a round. A cluster barrier would do,
// but it waits for all of a block's stores to reach L2 and then empties L1.
struct Mailbox {
  uint64_t barriers[2];
  float values[2][16];
};

FUSENORM_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Every thread of the cluster calls this once, before the first round.
FUSENORM_DEVICE void open_mailbox(Mailbox& box) {
#if __CUDA_ARCH__ >= 900
  if (thread_x() == 0) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%0 + 8], 1;"
        "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(box.barriers))
        : "memory");
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
}

// Gives this block's `kEach` values to all, and returns the cluster's `count`, block by block.
// Thread t brings value t % kEach. Rounds count from 0, and the block must pass a barrier between
// two of them.
template <unsigned kEach>
FUSENORM_DEVICE const float* swap_totals(Mailbox& box, unsigned round, unsigned count,
                                         float value) {
  float* values = box.values[round & 1];
#if __CUDA_ARCH__ >= 900
  const uint32_t barrier = shared_address(box.barriers + (round & 1));
  if (round == 0) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  if (thread_x() == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(4 * count)
                 : "memory");
  }
  if (thread_x() < count) {
    asm volatile(
        "{ .reg .b32 slot, barrier;"
        "  mapa.shared::cluster.u32 slot, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [slot], %3, [barrier]; "
        "}" ::"r"(shared_address(values + block_x() * kEach + thread_x() % kEach)),
        "r"(barrier), "r"(thread_x() / kEach), "f"(value)
        : "memory");
  }
  uint32_t arrived = 0;
  while (arrived == 0) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
        "p; }"
        : "=r"(arrived)
        : "r"(barrier), "r"(round >> 1 & 1)
        : "memory");
  }
#endif
  return values;
}

// Memory

// `once` bypasses L1. That helps a backward pass with a third input stream, but costs the forward
// kernels 2%.
enum class Reuse { once, often };

// Reads 16 aligned bytes if `wanted`, else leaves `words` alone. A predicate, where a branch would
// keep one load from being issued before the last has returned.
template <Reuse kReuse>
FUSENORM_DEVICE void load_16_bytes(const char* address, bool wanted, uint32_t* words) {
#define FUSENORM_LOAD(hint)                                                     \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" hint        \
               ".v4.b32 {%0, %1, %2, %3}, [%4]; }"                              \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) \
               : "l"(address), "r"(static_cast<int>(wanted))                    \
               : "memory")
  if constexpr (kReuse == Reuse::once) {
    FUSENORM_LOAD(".L1::no_allocate");
  } else {
    FUSENORM_LOAD("");
  }
#undef FUSENORM_LOAD
}

FUSENORM_DEVICE void store_16_bytes(char* address, const uint32_t* words) {
  *reinterpret_cast<uint4*>(address) = {words[0], words[1], words[2], words[3]};
}

FUSENORM_DEVICE void store_8_bytes(char* address, const uint32_t* words) {
  *reinterpret_cast<uint2*>(address) = {words[0], words[1]};
}

FUSENORM_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

#if __CUDA_ARCH__ >= 900
inline constexpr bool prefetches_stretches = true;
#else
inline constexpr bool prefetches_stretches = false;
#endif

// Both are multiples of 16.
FUSENORM_DEVICE void prefetch_stretch(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Numbers. A pair's first value is in the low bits.

// Makes a chain of addresses step by step. Left alone, the compiler would keep every offset of
// every stream in registers.
template <class Pointer>
FUSENORM_DEVICE Pointer opaque(Pointer address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Keeps the work that gives this value where it is written. The compiler would merge it with
// another branch's, move it out of its branch, or repeat it later.
FUSENORM_DEVICE float pinned(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

// Whatever a register holds, which takes no instruction.
FUSENORM_DEVICE uint32_t anything() {
  uint32_t word;
  asm volatile("" : "=r"(word));
  return word;
}

// The 32 bits of the pair that start at bit `shift`, which is below 32.
FUSENORM_DEVICE uint32_t funnel_shift(uint32_t low, uint32_t high, int shift) {
  return __funnelshift_r(low, high, shift);
}

// One instruction, where the compiler would branch around the work that gives `yes`.
FUSENORM_DEVICE float select(bool condition, float yes, float no) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.f32 %0, %0, %1, p; }"
      : "+f"(yes)
      : "f"(no), "r"(static_cast<int>(condition)));
  return yes;
}

FUSENORM_DEVICE uint32_t pack_pair(BFloat16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FUSENORM_DEVICE uint32_t pack_pair(Float16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FUSENORM_DEVICE uint32_t pack_pair(E4M3, float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return encode<E4M3, uint32_t>(low) | encode<E4M3, uint32_t>(high) << 8;
#endif
}

FUSENORM_DEVICE uint32_t pack_pair(E5M2, float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return encode<E5M2, uint32_t>(low) | encode<E5M2, uint32_t>(high) << 8;
#endif
}

// Of each half by itself. A NaN wins.
FUSENORM_DEVICE uint32_t larger_pair(BFloat16, uint32_t a, uint32_t b) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Four values, to nearest even. A NaN becomes 0.
FUSENORM_DEVICE uint32_t pack_int8(const float* values) {
  uint32_t word;
  asm("{ .reg .b32 upper; cvt.pack.sat.s8.s32.b32 upper, %4, %3, 0;"
      "  cvt.pack.sat.s8.s32.b32 %0, %2, %1, upper; }"
      : "=r"(word)
      : "r"(__float2int_rn(values[0])), "r"(__float2int_rn(values[1])),
        "r"(__float2int_rn(values[2])), "r"(__float2int_rn(values[3])));
  return word;
}

// a * b + c, limited to [0, 1] at no cost. A NaN becomes 0.
FUSENORM_DEVICE float saturating_multiply_add(float a, float b, float c) {
  return __saturatef(fmaf(a, b, c));
}

FUSENORM_DEVICE float widen_float16(uint16_t code) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
  return value;
}

// The arithmetic of core/activations.hpp.
struct Math {
  using Float = float;

  static FUSENORM_DEVICE float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static FUSENORM_DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static FUSENORM_DEVICE float at_most(float x, float bound) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
    return x;
  }
  static FUSENORM_DEVICE float at_least(float x, float bound) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
    return x;
  }
  static FUSENORM_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
  static FUSENORM_DEVICE float absolute(float x) { return fabsf(x); }
};

}  // namespace fusenorm::cuda
