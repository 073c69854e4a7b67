// The emulator's body for src/cuda/hardware.cuh, which documents each name. It cannot check PTX,
// memory ordering or speed.
#pragma once

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "../fibers.hpp"
#include "core/formats.hpp"

#define FUSENORM_DEVICE inline
#define FUSENORM_CALLED inline
#define FUSENORM_KERNEL(most_threads)
#define FUSENORM_PARAMETER const
#define FUSENORM_UNROLL

namespace fusenorm::cuda {

template <class... Arguments>
void launch(void (*kernel)(Arguments...), const LaunchShape& shape, const DeviceScope& /*device*/,
            const Arguments&... arguments) {
  emulator::run_grid(shape, [&] { kernel(arguments...); });
}

inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}

inline unsigned thread_x() { return emulator::place().thread_x; }
inline unsigned thread_y() { return emulator::place().thread_y; }
inline unsigned threads_x() { return emulator::place().threads_x; }
inline unsigned block_x() { return emulator::place().block_x; }
inline unsigned block_yz() { return emulator::place().block_yz; }

inline void assume(bool fact) {
  if (!fact) std::abort();
}

inline float shuffle_xor(float value, int mask) {
  return emulator::exchange(value, emulator::lane() ^ mask);
}
inline float shuffle_from(float value, int source, int run) {
  return emulator::exchange(value, emulator::lane() / run * run + source);
}
inline uint32_t shuffle_from_next(uint32_t value) {
  const unsigned source = smaller<unsigned>(emulator::lane() + 1, 31);
  return reinterpret_bits<uint32_t>(emulator::exchange(reinterpret_bits<float>(value), source));
}

inline uint32_t ballot(bool vote) {
  uint32_t bits = static_cast<uint32_t>(vote) << emulator::lane();
  for (int mask = 1; mask < 32; mask *= 2)
    bits |= reinterpret_bits<uint32_t>(shuffle_xor(reinterpret_bits<float>(bits), mask));
  return bits;
}
inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

using emulator::sync_block;

template <class Storage>
Storage& shared() {
  static char key;
  return *static_cast<Storage*>(emulator::shared_memory(&key, sizeof(Storage)));
}

struct Mailbox {
  float values[2][16];
};
inline void open_mailbox(Mailbox& /*box*/) { emulator::sync_cluster(); }
template <unsigned kEach>
const float* swap_totals(Mailbox& box, unsigned round, unsigned count, float value) {
  float* values = box.values[round & 1];
  float* slot = values + block_x() * kEach + thread_x() % kEach;
  if (thread_x() < count)
    *static_cast<float*>(emulator::in_block(slot, thread_x() / kEach)) = value;
  emulator::sync_cluster();
  return values;
}

enum class Reuse { once, often };

// A GPU faults on a misaligned vector.
template <class Pointer>
Pointer aligned_to(int bytes, Pointer address) {
  if (reinterpret_cast<std::uintptr_t>(address) % bytes != 0) std::abort();
  return address;
}

template <Reuse>
void load_16_bytes(const char* address, bool wanted, uint32_t* words) {
  if (wanted) std::memcpy(words, aligned_to(16, address), 16);
}
inline void store_16_bytes(char* address, const uint32_t* words) {
  std::memcpy(aligned_to(16, address), words, 16);
}
inline void store_8_bytes(char* address, const uint32_t* words) {
  std::memcpy(aligned_to(8, address), words, 8);
}
// Reads, so that a sanitizer sees a prefetch that leaves its buffer.
inline void prefetch_to_l2(const void* address) { *static_cast<const volatile char*>(address); }

inline constexpr bool prefetches_stretches = true;

inline void prefetch_stretch(const void* address, uint32_t bytes) {
  if ((reinterpret_cast<std::uintptr_t>(address) | bytes) % 16 != 0) std::abort();
  prefetch_to_l2(address);
  prefetch_to_l2(static_cast<const char*>(address) + bytes - 1);
}

template <class Pointer>
Pointer opaque(Pointer address) {
  return address;
}

inline float pinned(float value) { return value; }

inline uint32_t anything() { return nan_bits; }  // which shows in a result that it reaches

inline uint32_t funnel_shift(uint32_t low, uint32_t high, int shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> shift);
}

inline float select(bool condition, float yes, float no) { return condition ? yes : no; }

inline uint32_t pack_pair(BFloat16, float low, float high) {
  return encode_bfloat16<uint32_t>(low) | encode_bfloat16<uint32_t>(high) << 16;
}
template <class Format>
uint32_t pack_pair(Format, float low, float high) {
  constexpr int bits = 8 * sizeof(typename Format::Storage);
  return encode<Format, uint32_t>(low) | encode<Format, uint32_t>(high) << bits;
}
inline uint32_t pack_int8(const float* values) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= encode_int8<uint32_t>(values[i]) << 8 * i;
  return word;
}
inline float saturating_multiply_add(float a, float b, float c) {
  const float sum = std::fma(a, b, c);
  return sum > 0 ? std::fmin(sum, 1.0F) : 0.0F;
}
inline float widen_float16(uint16_t code) { return decode<Float16, float>(uint32_t{code}); }

struct Math {
  using Float = float;

  static float exp2(float x) { return flushed(std::exp2(x)); }
  static float reciprocal(float x) { return flushed(1.0F / x); }
  static float at_most(float x, float bound) { return x > bound || std::isnan(bound) ? bound : x; }
  static float at_least(float x, float bound) { return x < bound || std::isnan(bound) ? bound : x; }
  static float multiply_add(float a, float b, float c) { return std::fma(a, b, c); }
  static float absolute(float x) { return std::fabs(x); }

 private:
  static float flushed(float x) { return std::fabs(x) < 0x1p-126F ? 0.0F : x; }
};

inline uint32_t larger_pair(BFloat16, uint32_t a, uint32_t b) {
  const auto upper = [](uint32_t x, uint32_t y) {
    const auto widen = [](uint32_t word) { return reinterpret_bits<float>(word & 0xFFFF0000); };
    return reinterpret_bits<uint32_t>(Math::at_least(widen(x), widen(y)));
  };
  return upper(a, b) | upper(a << 16, b << 16) >> 16;
}

}  // namespace fusenorm::cuda
