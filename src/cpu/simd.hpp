// SIMD vectors for the instruction set that this file is being compiled for. Everything in
// src/cpu that includes it is built once for each set, in a namespace of that set's name.
#pragma once

#include <type_traits>
#include <utility>

#include "core/formats.hpp"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace fusenorm::cpu::FUSENORM_ISA {

#if defined(__AVX512F__)
inline constexpr int lanes = 16;
#elif defined(__AVX2__)
inline constexpr int lanes = 8;
#else
inline constexpr int lanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * lanes)));
using Words = uint32_t __attribute__((vector_size(4 * lanes)));
using Integers = std::int32_t __attribute__((vector_size(4 * lanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * lanes)));
using Bytes = uint8_t __attribute__((vector_size(lanes)));

// Subtracting zero keeps the sign of -0.0, where adding it would not.
FUSENORM_INLINE Floats splat(float value) { return value - Floats{}; }

template <class Vector>
FUSENORM_INLINE Vector load(const void* source) {
  Vector vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
FUSENORM_INLINE void store(void* target, Vector vector) {
  __builtin_memcpy(target, &vector, sizeof vector);
}

// Lanes kFirst, kFirst + 2, ... of a followed by b.
template <int kFirst, class Vector>
FUSENORM_INLINE Vector every_other(Vector a, Vector b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
  }(std::make_integer_sequence<int, lanes>{});
}

// a[0], b[0], a[1], b[1], ...: the first or the second half of each.
template <int kHalf = 0>
FUSENORM_INLINE Floats alternating(Floats a, Floats b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, ((kHalf * lanes + kLane) / 2 + kLane % 2 * lanes)...);
  }(std::make_integer_sequence<int, lanes>{});
}

// A float or Floats, in which a NaN has lost its low bits.
template <class Values>
FUSENORM_INLINE Values cleaned(Values values) {
  // NOLINTNEXTLINE(misc-redundant-expression): true for a NaN.
  return values != values ? __builtin_nanf("") : values;
}

// `vector` with lanes from `count` on replaced by `filler`.
FUSENORM_INLINE Floats keep_first(int count, Floats vector, float filler) {
  const auto index = []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Integers{kLane...};
  }(std::make_integer_sequence<int, lanes>{});
  return index < count ? vector : splat(filler);
}

// The compilers' generic code for changing a lane's width is several times slower than these.
FUSENORM_INLINE Words widen(Shorts codes) {
#if defined(__AVX512F__)
  return reinterpret_bits<Words>(_mm512_cvtepu16_epi32(reinterpret_bits<__m256i>(codes)));
#elif defined(__AVX2__)
  return reinterpret_bits<Words>(_mm256_cvtepu16_epi32(reinterpret_bits<__m128i>(codes)));
#else
  return __builtin_convertvector(codes, Words);
#endif
}

FUSENORM_INLINE Shorts to_shorts(Words codes) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto both = reinterpret_bits<__m256i>(codes);
  return reinterpret_bits<Shorts>(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(codes, Shorts);
#endif
}

FUSENORM_INLINE Bytes to_bytes(Words codes) {
#if defined(__AVX512F__)
  return reinterpret_bits<Bytes>(_mm512_cvtepi32_epi8(reinterpret_bits<__m512i>(codes)));
#elif defined(__AVX2__)
  const auto shorts = reinterpret_bits<__m128i>(to_shorts(codes));
  return reinterpret_bits<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
#else
  return __builtin_convertvector(codes, Bytes);
#endif
}

// Between floats and `lanes` consecutive elements of each format.

FUSENORM_INLINE Floats unpack(Float32, const void* source) { return load<Floats>(source); }
FUSENORM_INLINE Floats pack(Float32, Floats values) { return values; }

FUSENORM_INLINE Floats unpack(BFloat16, const void* source) {
  return reinterpret_bits<Floats>(widen(load<Shorts>(source)) << 16);
}
// The bfloat16 is each lane's upper half.
FUSENORM_INLINE Words round_upper_halves(Floats values) {
  const auto bits = reinterpret_bits<Words>(values);
  // NOLINTNEXTLINE(misc-redundant-expression): all ones for a NaN.
  return values != values ? ~Words{} : bits + 0x7FFFU + ((bits >> 16) & 1U);
}
FUSENORM_INLINE Shorts pack(BFloat16, Floats values) {
#if defined(__AVX512F__)
  const auto odd = _mm256_set_epi16(31, 29, 27, 25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1);
  return reinterpret_bits<Shorts>(_mm512_castsi512_si256(_mm512_permutexvar_epi16(
      _mm512_castsi256_si512(odd), reinterpret_bits<__m512i>(round_upper_halves(values)))));
#else
  return to_shorts(round_upper_halves(values) >> 16);
#endif
}

FUSENORM_INLINE Floats unpack(Float16, const void* source) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(source));
#else
  return decode<Float16, Floats>(widen(load<Shorts>(source)));
#endif
}
FUSENORM_INLINE Shorts pack(Float16, Floats values) {
#if defined(__AVX512F__)
  return reinterpret_bits<Shorts>(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return reinterpret_bits<Shorts>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  return to_shorts(encode<Float16, Words>(values));
#endif
}

template <class Format>
  requires(sizeof(typename Format::Storage) == 1)
FUSENORM_INLINE Floats unpack(Format, const void* source) {
  return decode<Format, Floats>(widen(__builtin_convertvector(load<Bytes>(source), Shorts)));
}
template <class Format>
  requires(sizeof(typename Format::Storage) == 1)
FUSENORM_INLINE Bytes pack(Format, Floats values) {
  return to_bytes(encode<Format, Words>(values));
}

FUSENORM_INLINE Floats unpack(Int8, const void* source) {
  return decode_int8<Floats>(widen(__builtin_convertvector(load<Bytes>(source), Shorts)));
}
FUSENORM_INLINE Bytes pack(Int8, Floats values) { return to_bytes(encode_int8<Words>(values)); }

// Bytes as they are, each in the low bits of a lane.
struct Codes {
  using Storage = uint8_t;
};
FUSENORM_INLINE Floats unpack(Codes, const void* source) {
  return reinterpret_bits<Floats>(widen(__builtin_convertvector(load<Bytes>(source), Shorts)));
}
FUSENORM_INLINE Bytes pack(Codes, Floats bits) { return to_bytes(reinterpret_bits<Words>(bits)); }

FUSENORM_INLINE Floats round_to(DType dtype, Floats values) {
  if (dtype == DType::bfloat16) {
    return reinterpret_bits<Floats>(round_upper_halves(values) & 0xFFFF0000U);
  }
  if (dtype == DType::float32) return values;
  const Shorts codes = pack(Float16{}, values);
  return unpack(Float16{}, &codes);
}

// The arithmetic of core/activations.hpp. It uses no fused or approximate instruction, so every
// instruction set gives the same bits.
struct Math {
  using Float = Floats;

  static FUSENORM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
  static FUSENORM_INLINE Floats reciprocal(Floats x) { return 1.0F / x; }
  static FUSENORM_INLINE Floats at_most(Floats x, float top) { return x > top ? splat(top) : x; }
  static FUSENORM_INLINE Floats at_least(Floats x, float low) { return x < low ? splat(low) : x; }
  static FUSENORM_INLINE Floats absolute(Floats x) {
    return reinterpret_bits<Floats>(reinterpret_bits<Words>(x) & magnitude_mask);
  }

  // 2^nearest * 2^rest. The ends of the clamp give exactly zero and infinity. The polynomial is a
  // minimax fit on [-0.5, 0.5], with a relative error under 1e-7.
  static FUSENORM_INLINE Floats exp2(Floats x) {
    constexpr float anchor = 0x1.8p23F + 127.0F;  // leaves the biased exponent in the low bits
    const Floats clamped = at_most(at_least(x, -127.0F), 128.0F);
    const Floats anchored = clamped + anchor;
    const Floats rest = clamped - (anchored - anchor);
    Floats power = 0.00967151833F + rest * 0.00132647234F;
    power = 0.055507338F + rest * power;
    power = 0.24022242F + rest * power;
    power = 0.693146978F + rest * power;
    power = 1.0F + rest * power;
    return power * reinterpret_bits<Floats>(reinterpret_bits<Words>(anchored) << 23);
  }
};

}  // namespace fusenorm::cpu::FUSENORM_ISA
