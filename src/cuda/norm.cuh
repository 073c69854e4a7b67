// The middle stages of every kernel with a norm in it, forward and backward.
#pragma once

#include "cuda/row.cuh"

namespace fusenorm::cuda {

FUSENORM_DEVICE float inverse_root(float squares, const NormProblem& problem, float eps) {
  return 1.0F / sqrtf(squares / problem.divisor + eps);
}

// r, for a row of Values.
template <class Row>
FUSENORM_DEVICE float inverse_root(const Row& row, const NormProblem& problem, float eps) {
  const float squares = row.template reduce<Sum>([](auto values) {
    values.update([](float value) { return value * value; });
    return values;
  });
  return inverse_root(squares, problem, eps);
}

struct TimesWeight {
  float offset;
  FUSENORM_DEVICE float operator()(float n, float weight) const { return n * (weight + offset); }
};

template <class Access, int kVectors>
FUSENORM_DEVICE void apply_weight(const NormProblem& problem, const Access& access,
                                  Values<kVectors>& values) {
  if (problem.weight) access.weigh(values, problem.weight, TimesWeight{problem.weight_offset});
}

// In a backward pass: the normalised row, and the gradient that arrives at it.
template <int kVectors>
struct Factors {
  Values<kVectors> n, g;
};

// Each vector's share of a dot product. A tile's g is zero past the row's end, so nothing is
// masked.
template <int kVectors, class Factor>
FUSENORM_DEVICE Partials<kVectors> dot(const Values<kVectors>& g, Factor factor) {
  Partials<kVectors> sums{};
  FUSENORM_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    FUSENORM_UNROLL
    for (int i = 0; i < vector_width; ++i)
      sums.at[j] = Math::multiply_add(g.at[j][i], factor(j, i), sums.at[j]);
  }
  return sums;
}

// Replaces g with (g - n * mean(g * n) - mean(g)) * r in a row of Factors. mean(g) is for
// LayerNorm only.
template <class Row>
FUSENORM_DEVICE auto through_norm(const Row& row, const NormProblem& problem, bool centred,
                                  float r) {
  const float share = -r * Math::reciprocal(problem.divisor);
  const auto with_n = [](const auto& f) {
    return dot(f.g, [&](int j, int i) { return f.n.at[j][i]; });
  };
  const auto with_ones = [](const auto& f) { return dot(f.g, [](int, int) { return 1.0F; }); };
  const TwoSums sums =
      centred ? row.sum_both(with_n, with_ones) : TwoSums{row.template reduce<Sum>(with_n)};
  const float along_n = share * sums.first, along_ones = centred ? share * sums.second : 0;
  return row.then([=](const Tile&, auto& factors) {
    factors.g.update(
        [&](float g, float n) {
          return Math::multiply_add(n, along_n, Math::multiply_add(g, r, along_ones));
        },
        factors.n);
  });
}

}  // namespace fusenorm::cuda
