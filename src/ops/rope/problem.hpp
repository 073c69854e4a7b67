// The checked calls of qk_norm_rope. `prepare` throws for a bad argument.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

// The heads of q, or of k, as rows. `out` is the result, or in a backward pass dx.
struct RopeSide : NormProblem {
  Stream cos, sin, dy, out;
  ColumnSum dweight;
  int64_t heads = 0;
  bool weight_per_head = false;
};

struct RopeProblem {
  Extent extent;  // of the side that the work is cut by: usually the one with more heads
  RopeSide sides[2];
  int64_t rotary_width = 0;
  float eps = 0;
  bool interleaved = false, normalised = true, round_before_weight = false;
};

struct RopeForward : RopeProblem {};

struct RopeBackward : RopeProblem {
  ColumnSums sums;  // the two sides' dweight
};

RopeForward prepare(const RopeInputs& inputs, const RopeOutputs& outputs);
// With `only`, 0 for q or 1 for k, the other side is checked but left out.
RopeBackward prepare(const RopeInputs& inputs, const RopeGradients& gradients,
                     const Context& context, std::optional<int> only = {});

}  // namespace fusenorm
