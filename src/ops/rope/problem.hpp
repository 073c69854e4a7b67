// The checked calls of qk_norm_rope. `prepare` throws for a bad argument.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

// Which row of the tables each head takes. The streams of cos and sin then stay on their first.
struct Positions {
  Stream stream;
  int64_t table_rows = 0, cos_stride = 0, sin_stride = 0;

  // -1 for one that is outside the tables.
  [[nodiscard]] FUSENORM_INLINE int64_t of(const Extent& extent, int64_t row) const {
    const int64_t position = stream.dtype == DType::int32 ? extent.at<int32_t>(stream, row)
                                                          : extent.at<int64_t>(stream, row);
    return position >= 0 && position < table_rows ? position : -1;
  }
};

// A table's stream, on the row of a position. One outside the table reads the first.
FUSENORM_INLINE Stream moved(Stream table, int64_t position, int64_t stride) {
  table.data += larger<int64_t>(position, 0) * stride;
  return table;
}

// The heads of q, or of k, as rows. `out` is the result, or in a backward pass dx.
struct RopeSide : NormProblem {
  Stream cos, sin, dy, out;
  ColumnSum dweight;
  int64_t heads = 0;
  bool weight_per_head = false;
  Positions positions;
};

struct RopeProblem {
  Extent extent;  // of the side that the work is cut by: usually the one with more heads
  RopeSide sides[2];
  int64_t rotary_width = 0;
  float eps = 0;
  bool interleaved = false, normalised = true, round_before_weight = false;
};

struct RopeForward : RopeProblem {
  bool in_place = false;
};

struct RopeBackward : RopeProblem {
  ColumnSums sums;  // the two sides' dweight
};

RopeForward prepare(const RopeInputs& inputs, const RopeOutputs& outputs);
// With `only`, 0 for q or 1 for k, the other side is checked but left out.
RopeBackward prepare(const RopeInputs& inputs, const RopeGradients& gradients,
                     const Context& context, std::optional<int> only = {});

}  // namespace fusenorm
