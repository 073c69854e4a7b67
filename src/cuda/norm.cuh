// The middle stages of every kernel with a norm in it, forward and backward.
#pragma once

#include "cuda/row.cuh"

namespace fusenorm::cuda {

// r = 1 / sqrt(sum(v * v) / divisor + eps), for a row of Values.
template <class Row>
FUSENORM_DEVICE float inverse_root(const Row& row, const NormProblem& problem, float eps) {
  const float squares = row.template reduce<Sum>([](auto values) {
    values.update([](float value) { return value * value; });
    return values;
  });
  return 1.0F / sqrtf(squares / problem.divisor + eps);
}

template <int kVectors>
FUSENORM_DEVICE void apply_weight(const NormProblem& problem, const Values<kVectors>& weight,
                                  Values<kVectors>& values) {
  values.update([&](float n, float w) { return n * (w + problem.weight_offset); }, weight);
}

template <class Access, int kVectors>
FUSENORM_DEVICE void load_and_apply_weight(const NormProblem& problem, const Access& access,
                                           Values<kVectors>& values) {
  if (!problem.weight) return;
  access.with_weight(problem.weight, [&](const Values<kVectors>& weight) {
    apply_weight(problem, weight, values);
  });
}

// In a backward pass: the normalised row, and the gradient that arrives at it.
template <int kVectors>
struct Factors {
  Values<kVectors> n, g;

  [[nodiscard]] FUSENORM_DEVICE Values<kVectors> product() const {
    Values<kVectors> result = g;
    result.multiply(n);
    return result;
  }
};

// Replaces g with (g - n * mean(g * n) - mean(g)) * r in a row of Factors. mean(g) is for
// LayerNorm only.
template <class Row>
FUSENORM_DEVICE auto through_norm(const Row& row, const NormProblem& problem, bool centred,
                                  float r) {
  const float share = 1.0F / problem.divisor;
  const float along_n = share * row.template reduce<Sum>([](const auto& f) { return f.product(); });
  float along_ones = 0;
  if (centred) along_ones = share * row.template reduce<Sum>([](const auto& f) { return f.g; });
  return row.then([=](const Tile&, auto& factors) {
    factors.g.update(
        [&](float g, float n) { return (g - Math::multiply_add(n, along_n, along_ones)) * r; },
        factors.n);
  });
}

}  // namespace fusenorm::cuda
