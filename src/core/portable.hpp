// What code shared by the CPU and the GPU is written with.
#pragma once

#include <cstdint>

// Always inlined: an out-of-line copy compiled for AVX-512 could be linked into baseline code.
#ifdef __CUDACC__
#define FUSENORM_INLINE __host__ __device__ __forceinline__
#else
#define FUSENORM_INLINE inline __attribute__((always_inline))
#endif

namespace fusenorm {

using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

template <class To, class From>
FUSENORM_INLINE To reinterpret_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class Integer>
FUSENORM_INLINE constexpr Integer divide_up(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

FUSENORM_INLINE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

template <class Value>
FUSENORM_INLINE constexpr Value smaller(Value a, Value b) {
  return a < b ? a : b;
}

template <class Value>
FUSENORM_INLINE constexpr Value larger(Value a, Value b) {
  return a < b ? b : a;
}

}  // namespace fusenorm
