// The checked calls of the activations. `prepare` throws for a bad argument.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

struct ActivationProblem {
  Extent extent;
  Stream gate, up, bias;
  Activation kind = Activation::silu;
  bool limited = false;
  float limit = 0;  // infinite unless limited
};

struct ActivationForward : ActivationProblem {
  Sink sink;
};

struct ActivationBackward : ActivationProblem {
  Stream dy, dgate, dup, y;
  ColumnSums sums;
};

ActivationForward prepare(const ActivationInputs& inputs, const Output& y);
ActivationBackward prepare(const ActivationInputs& inputs, const ActivationGradients& gradients,
                           const Context& context);

}  // namespace fusenorm
