// The first stage of a norm on the CPU, in both directions: the sum of its terms.
#pragma once

#include "cpu/row.hpp"
#include "ops/norm/problem.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

// Whether new_residual takes the sum of two terms, which the norm can then read back from there.
inline bool adds_in_one_pass(const NormForward& problem) {
  const Terms& terms = problem.terms;
  return problem.new_residual && terms.residual && terms.round_sum && !terms.x2 &&
         terms.x_scale == 1;
}

template <class AnyRow>
void combine(const Terms& terms, const AnyRow& row, Buffer sum) {
  const auto add = [&](const Stream& stream, DType rounding) {
    row.read(stream, [=](int64_t column, Floats term) {
      sum.put(column, round_to(rounding, sum(column) + term));
    });
  };
  row.read(terms.x, [=](int64_t column, Floats x) { sum.put(column, x); });
  if (terms.x_scale != 1) {
    row.each([=, dtype = terms.x.dtype, scale = terms.x_scale](int64_t column) {
      sum.put(column, round_to(dtype, sum(column) * scale));
    });
  }
  if (terms.x2) add(terms.x2, terms.x.dtype);
  if (terms.residual) add(terms.residual, terms.round_sum ? terms.residual.dtype : DType::float32);
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
