// The checked calls of the FP8 casts. `prepare` throws for a bad argument.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

struct Quantize {
  Extent extent;
  Stream x;
  Sink sink;
};

struct Dequantize {
  Extent extent;
  Stream fp8, out;
  Scales scales;
};

struct TileCast {
  static constexpr int side = 128;

  Extent extent;  // the work, as one "row" a tile
  Extent matrix;
  Stream x, data, transposed;
  Scales scales;  // in the row layout, with a row for each row of tiles
  int64_t tiles_across = 0;
  bool per_column = false;
};

Quantize prepare(const ConstView& x, const Fp8Tensor& out);
Dequantize prepare(const ConstFp8Tensor& quantized, const View& out);
TileCast prepare(const ConstView& x, const TileOutputs& out);

}  // namespace fusenorm
