// What the casts by rows and by tiles share: a packet of 16 bytes, its maxima and its codes.
#pragma once

#include "cuda/packet.cuh"
#include "cuda/reduce.cuh"
#include "ops/row_fp8/plan.hpp"

namespace fusenorm::cuda::row_fp8 {

template <class Type>
constexpr int elements = packet_bytes / sizeof(typename Type::Storage);

template <class Type>
using Piece = Packet<Type, elements<Type>>;

// Of each element by itself. Magnitudes of float16 are in the same order if read as bfloat16.
template <class Type>
FUSENORM_DEVICE uint32_t larger_word(uint32_t largest, uint32_t word) {
  if constexpr (std::is_same_v<Type, Float32>) {
    const float magnitude = Math::absolute(reinterpret_bits<float>(word));
    return reinterpret_bits<uint32_t>(Largest::of(reinterpret_bits<float>(largest), magnitude));
  } else {
    return larger_pair(BFloat16{}, largest, word & 0x7FFF7FFFU);
  }
}

template <class Type>
FUSENORM_DEVICE float largest_in(const Piece<Type>& piece) {
  Piece<Type> all;
  FUSENORM_UNROLL
  for (const uint32_t word : piece.words) all.words[0] = larger_word<Type>(all.words[0], word);
  return Largest::of(all.at(0), all.at(1));
}

// Four codes. `scaled` gives the value for each.
template <class Scaled>
FUSENORM_DEVICE uint32_t four_codes(int first, Scaled scaled) {
  return pack_pair(E4M3{}, scaled(first), scaled(first + 1)) |
         pack_pair(E4M3{}, scaled(first + 2), scaled(first + 3)) << 16;
}

// A byte for each element of a packet. `four` gives those from an element on.
template <class Type, class Four>
FUSENORM_DEVICE void store_bytes(void* row, int packet, Four four) {
  char* address = static_cast<char*>(row) + static_cast<unsigned>(packet * elements<Type>);
  if constexpr (elements<Type> == 4) {
    *reinterpret_cast<uint32_t*>(address) = four(0);
  } else {
    const uint32_t words[] = {four(0), four(4)};
    store_8_bytes(address, words);
  }
}

template <class Type>
FUSENORM_DEVICE void store_codes(void* row, int packet, const Piece<Type>& piece,
                                 float multiplier) {
  store_bytes<Type>(row, packet, [&](int first) {
    return four_codes(first, [&](int i) { return piece.at(i) * multiplier; });
  });
}

template <class Type>
FUSENORM_DEVICE void store_exponents(void* row, int packet, const Piece<Type>& largest) {
  store_bytes<Type>(row, packet, [&](int first) {
    uint32_t word = 0;
    FUSENORM_UNROLL
    for (int i = 0; i < 4; ++i) word |= scale_exponent(largest.at(first + i)) << 8 * i;
    return word;
  });
}

template <class Function>
auto for_dtype(DType dtype, Function function) {
  if (dtype == DType::bfloat16) return function(BFloat16{});
  return dtype == DType::float16 ? function(Float16{}) : function(Float32{});
}

}  // namespace fusenorm::cuda::row_fp8
