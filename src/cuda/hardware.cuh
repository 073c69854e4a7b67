// Everything that only a GPU can do. Kernels reach the hardware through this header alone, so that
// the tests can swap it for one that runs each thread as a fiber.
#pragma once

#include <cuda_runtime.h>

#include "core/formats.hpp"
#include "cuda/device.hpp"

#define FUSENORM_DEVICE __device__ __forceinline__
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
FUSENORM_DEVICE unsigned block_x() { return blockIdx.x; }
FUSENORM_DEVICE unsigned block_yz() { return blockIdx.z * gridDim.y + blockIdx.y; }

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

FUSENORM_DEVICE void sync_block() { __syncthreads(); }

// Waits until every block of the cluster has started. It orders no memory.
FUSENORM_DEVICE void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;");
#endif
}

FUSENORM_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// The block's one shared object of this type, uninitialised.
template <class Storage>
FUSENORM_DEVICE Storage& shared() {
  __shared__ Storage storage;
  return storage;
}

// The same place in the shared memory of another block of the cluster.
FUSENORM_DEVICE float* in_block(float* local, int rank) {
#if __CUDA_ARCH__ >= 900
  return static_cast<float*>(__cluster_map_shared_rank(local, rank));
#else
  return local;
#endif
}

// Memory

// Row data is read once, and would only push the weights out of L1.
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

// Numbers. A pair's first value is in the low bits.

// Makes a chain of addresses step by step. Left alone, the compiler would keep every offset of
// every stream in registers.
template <class Pointer>
FUSENORM_DEVICE Pointer opaque(Pointer address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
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
