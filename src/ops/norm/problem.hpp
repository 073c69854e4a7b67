// The checked calls of the norms. `prepare` throws for a bad argument.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

struct NormForward : NormProblem {
  Stream bias, shift, new_residual;
  Sink sink;
  float eps = 0;
  bool round_before_weight = false;
};

struct NormBackward : NormProblem {
  Stream dy, dnew_residual, dx, dresidual;
  ColumnSums sums;
  float dx_scale = 1;
};

class Operands;

// The steps of `prepare` that the modulated calls share. They leave out the modulation.
void add_inputs(const NormInputs& inputs, Operands& operands, NormProblem& problem);
void add_forward(const NormInputs& inputs, const NormOutputs& outputs, Operands& operands,
                 NormForward& problem);

NormForward prepare(const NormInputs& inputs, const NormOutputs& outputs);
NormBackward prepare(const NormInputs& inputs, const NormGradients& gradients,
                     const Context& context);

}  // namespace fusenorm
