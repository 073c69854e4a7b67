// The checked calls of the activations. `prepare` throws for a bad argument.
#pragma once

#include "core/activations.hpp"
#include "core/problems.hpp"

namespace fusenorm {

struct ActivationProblem {
  Extent extent;
  Stream gate, up, bias;
  Activation kind = Activation::silu;
  bool limited = false;
  float limit = 0;  // infinite unless limited
  // The rest count only with `has_options`. Interleaved streams take every other element.
  Gating gating;
  bool has_options = false, interleaved = false, round_activation = false;
};

struct ActivationForward : ActivationProblem {
  Sink sink;
  const std::int32_t* counts = nullptr;
  int64_t rows_each = 0, experts = 0;

  [[nodiscard]] FUSENORM_INLINE int64_t rows_of(int64_t expert) const {
    return larger<int64_t>(smaller<int64_t>(counts[expert], rows_each), 0);
  }

  // The call on the rows that this expert uses; without `counts`, the whole call.
  [[nodiscard]] FUSENORM_INLINE ActivationForward of_expert(int64_t expert) const {
    ActivationForward part = *this;
    if (counts == nullptr) return part;
    part.extent.rows = rows_of(expert);
    part.extent.nested = false;
    part.gate = from_row(gate, expert * rows_each);
    part.up = from_row(up, expert * rows_each);
    part.sink.plain = from_row(sink.plain, expert * rows_each);
    part.sink.fp8 = from_row(sink.fp8, expert * rows_each);
    if (sink.fp8 && !sink.scales.fixed) part.sink.scales.data += expert * sink.scales.bytes();
    return part;
  }

  [[nodiscard]] FUSENORM_INLINE Stream from_row(Stream stream, int64_t row) const {
    if (stream) stream.data = extent.row_start(stream, row);
    stream.middle_carry = stream.outer_carry = 0;
    return stream;
  }
};

struct ActivationBackward : ActivationProblem {
  Stream dy, dgate, dup, y, row_scale, drow_scale;
  ColumnSums sums;
};

ActivationForward prepare(const ActivationInputs& inputs, const Output& y);
ActivationBackward prepare(const ActivationInputs& inputs, const ActivationGradients& gradients,
                           const Context& context);

}  // namespace fusenorm
