// Weights in the 4-bit formats of bitsandbytes. docs/lora.md has their arithmetic.
#pragma once

#include <cstdint>
#include <fusenorm/context.hpp>
#include <fusenorm/view.hpp>

namespace fusenorm {

enum class FourBitKind : std::uint8_t { nf4, fp4 };

// A tensor of n values in row-major order. Each view is dense and has one dimension, and every
// division here rounds up. Both block sizes are powers of two from 32 to 4096.
struct FourBitTensor {
  ConstView data{};    // uint8 [n / 2]: two codes a byte, the earlier one in the high bits
  ConstView scales{};  // float32 [n / block]; or with `scale_codes`, [n / block / scale_block]

  // Double quantisation has all three of these. The scale of block b is then
  // scale_table[scale_codes[b]] * scales[b / scale_block] + scale_offset.
  ConstView scale_codes{};   // uint8 [n / block]
  ConstView scale_table{};   // float32 [256]
  ConstView scale_offset{};  // float32 [1]

  FourBitKind kind = FourBitKind::nf4;
  DType rounding = DType::float32;  // each value is rounded to this type before the output's
  int block = 64;
  int scale_block = 256;
};

// Writes each code's value times its block's scale. `out` is dense, and has n elements.
void dequantize_4bit(const FourBitTensor& quantized, const View& out, const Context& context = {});

}  // namespace fusenorm
