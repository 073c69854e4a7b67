// The checked calls of gated_rms_norm. `prepare` throws for a bad argument.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

struct GatedNorm : NormProblem {
  Stream gate;
  Extent slice;  // the rows, with the width that is normalised together
  int64_t slices = 1;
  bool gate_first = false;

  [[nodiscard]] FUSENORM_INLINE float* saved_slice(int64_t row, int64_t index) const {
    return statistics + row * slices + index;
  }
};

struct GatedNormForward : GatedNorm {
  Sink sink;
  float eps = 0;
  bool round_before_weight = false;
};

struct GatedNormBackward : GatedNorm {
  Stream dy, dx, dgate;
  ColumnSums sums;
};

// Whether an FP8 group would reach across two slices, which `prepare` refuses.
bool casts_across_slices(const GatedNormInputs& inputs, const Fp8Tensor& fp8);

GatedNormForward prepare(const GatedNormInputs& inputs, const GatedNormOutputs& outputs);
GatedNormBackward prepare(const GatedNormInputs& inputs, const GatedNormGradients& gradients,
                          const Context& context);

}  // namespace fusenorm
