// Quantised data with its scales, and the two casts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <fusenorm/context.hpp>
#include <fusenorm/view.hpp>
#include <optional>

namespace fusenorm {

// docs/fp8.md gives each layout's bytes and its readers.
enum class ScaleLayout : std::uint8_t { row, column, column_aligned, packed_ue8m0, mx };

// The data's dtype is FP8's, int8 or float4_e2m1x2. All but FP8 take the layout `row`, and FP4 `mx`
// too; none has a fixed scale. docs/formats.md has their arithmetic.
enum class Format : std::uint8_t {
  fp8,
  int8,
  nvfp4,       // group 16
  mxfp4_ceil,  // these three: group 32
  mxfp4_floor,
  mxfp4_even,
};

struct Fp8Options {
  int group = 128;  // columns that share a scale: 32, 64, 128, or 0 for the whole row
  bool power_of_two = false;
  ScaleLayout layout = ScaleLayout::row;
  bool fixed_scale = false;  // `scales` is one float that is read, not written
  float min_amax = 1e-4F;
  Format format = Format::fp8;
  const float* global_scale = nullptr;  // NVFP4 only; on the call's device
};

template <class Pointer>
struct BasicFp8Tensor {
  BasicView<Pointer> data{};    // FP4 has half the width
  Pointer scales = nullptr;     // aligned to 4 bytes, but for FP4
  std::size_t scale_bytes = 0;  // the size of that buffer: at least scale_bytes(...)
  Fp8Options options{};

  // An Fp8Tensor converts to a ConstFp8Tensor, as the pointers do.
  template <std::same_as<const void*> Other>
  operator BasicFp8Tensor<Other>() const {
    return {data, scales, scale_bytes, options};
  }
};

using Fp8Tensor = BasicFp8Tensor<void*>;
using ConstFp8Tensor = BasicFp8Tensor<const void*>;

// The bytes that the scales of a [rows, width] tensor take, padding included.
std::size_t scale_bytes(std::int64_t rows, std::int64_t width, const Fp8Options& options);

// Where a kernel's result goes: to `plain`, to `fp8`, or to both.
struct Output {
  View plain{};
  Fp8Tensor fp8{};
  // The result is rounded to this type before it is quantised. Default: plain's, else x's.
  std::optional<DType> dtype{};
};

void quantize(const ConstView& x, const Fp8Tensor& out, const Context& context = {});
void dequantize(const ConstFp8Tensor& quantized, const View& out, const Context& context = {});

// The e4m3 casts of a [rows, width] matrix that the GEMMs of training need, in tiles of 128 by 128.
// With R = ceil(rows / 128), and rows past the last counting as zeros:
struct TileOutputs {
  View data{};              // optional; x's shape
  View transposed{};        // optional; dense [width, 128 * R], aligned to 8 bytes
  View scales{};            // dense float32 [R, ceil(width / 128)], or [R, width] if per_column
  bool per_column = false;  // a scale for each column of a tile: 1x128 groups of the transpose
  float min_amax = 1e-4F;
};

void quantize_tiles(const ConstView& x, const TileOutputs& out, const Context& context = {});

}  // namespace fusenorm
