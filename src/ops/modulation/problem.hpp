// The checked calls of the norms with `scale`, `shift` or `gate`, and of the gated add alone.
#pragma once

#include "ops/norm/problem.hpp"

namespace fusenorm {

struct ModulatedForward : NormForward {
  Stream scale, gate;
};

// A sample is a run of rows that add to the same totals, and is cut into `parts`. Part p of sample
// s writes the partial row p * samples + s.
struct ModulatedBackward : NormProblem {
  Stream normalised;  // v, or absent if the terms must be combined again
  Stream bias, scale, gate, dy, dnew_residual;
  Stream dx, dresidual, dscale, dshift, dgate;  // the last three where they are no sums
  // Registers hold three sums, and no weight beside them for dscale. A call that needs more gives
  // dscale and dshift a pass of their own.
  bool modulation_alone = false;
  ColumnSum product_sum, plain_sum, gate_sum;
  bool sums_affine = false;  // the first two are dweight and dbias, and not dscale and dshift
  int64_t samples = 1, rows_each = 0, parts = 1, pitch = 0;
  float dx_scale = 1;
};

// A shift of x's shape alone is left to the plain kernels.
bool is_modulated(const NormInputs& inputs);
bool is_modulated(const NormInputs& inputs, const NormGradients& gradients);

void modulated_forward(const NormInputs& inputs, const NormOutputs& outputs,
                       const Context& context);
void modulated_backward(const NormInputs& inputs, const NormGradients& gradients,
                        const Context& context);

}  // namespace fusenorm
