// The middle stages of every kernel with a norm in it, forward and backward.
#pragma once

#include "cpu/row.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

// weight + weight_offset, or ones.
inline void load_weight(const NormProblem& problem, Buffer weight, int64_t index = 0) {
  const Row row{problem.extent, index};
  if (!problem.weight) return row.each([=](int64_t column) { weight.put(column, splat(1)); });
  row.read(problem.weight, [=, offset = problem.weight_offset](int64_t column, Floats values) {
    weight.put(column, values + offset);
  });
}

// r = 1 / sqrt(sum(v * v) / divisor + eps)
template <class AnyRow, class Source>
float inverse_root(const AnyRow& row, Source v, float divisor, float eps, Buffer scratch) {
  const auto square = [=](int64_t column) {
    const Floats value = v(column);
    return value * value;
  };
  return 1.0F / __builtin_sqrtf(row.sum(square, scratch) / divisor + eps);
}

// What the forward pass saved of a row.
struct Statistics {
  float r, mean;

  Statistics(const NormProblem& problem, int64_t row)
      : r(cleaned(problem.saved(row)[0])),
        mean(problem.centred ? cleaned(problem.saved(row)[1]) : 0) {}

  [[nodiscard]] FUSENORM_INLINE Floats normalise(Floats values) const {
    return (values - mean) * r;
  }
};

// dv = (g - n * mean(g * n) - mean(g)) * r, where mean(g) is for LayerNorm only. dv may be g.
template <class AnyRow>
void through_norm(const NormProblem& problem, const AnyRow& row, Buffer n, Buffer g, float r,
                  Buffer dv, Buffer scratch) {
  const auto product = [=](int64_t column) { return g(column) * n(column); };
  const float along_n = row.sum(product, scratch) / problem.divisor;
  const float along_ones = problem.centred ? row.sum(g, scratch) / problem.divisor : 0;
  row.each([=](int64_t at) { dv.put(at, (g(at) - (n(at) * along_n + along_ones)) * r); });
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
