// An engine's RoPE: in place on a packed QKV buffer, from tables that hold every position.
#include <cmath>
#include <cstdio>
#include <fusenorm/fusenorm.hpp>
#include <vector>

int main() {
  using fusenorm::dense, fusenorm::DType;
  constexpr std::int64_t longest = 512, head_dim = 64, q_heads = 4, k_heads = 2;

  // Each angle stands in both columns of its pair. An engine makes these once.
  std::vector<float> cos(longest * head_dim), sin(cos.size());
  for (std::int64_t position = 0; position < longest; ++position) {
    for (std::int64_t column = 0; column < head_dim; ++column) {
      const double pair = column % (head_dim / 2);
      const double angle = position * std::pow(10000.0, -2 * pair / head_dim);
      cos[position * head_dim + column] = std::cos(angle);
      sin[position * head_dim + column] = std::sin(angle);
    }
  }

  const std::vector<std::int32_t> positions{7, 300, 0};
  const std::int64_t tokens = std::ssize(positions), heads = q_heads + 2 * k_heads;
  std::vector<float> qkv(tokens * heads * head_dim, 1);
  fusenorm::View q = dense(qkv.data(), DType::float32, {tokens, heads, head_dim}), k = q;
  q.shape[1] = q_heads;
  k.shape[1] = k_heads;
  k.data = &qkv[q_heads * head_dim];

  const fusenorm::RopeInputs inputs{
      .q = q,
      .k = k,
      .cos = dense(cos.data(), DType::float32, {longest, head_dim}),
      .sin = dense(sin.data(), DType::float32, {longest, head_dim}),
      .normalise = false,
      .positions = dense(positions.data(), DType::int32, {tokens}),
  };
  fusenorm::rope_forward(inputs, {.q = q, .k = k});

  const float got = qkv[(heads + q_heads) * head_dim];  // the second token's first key
  std::printf("RoPE: at position 300, 1 became %g\n", got);
  return std::abs(got - (std::cos(300.0) - std::sin(300.0))) < 1e-6 && qkv.back() == 1 ? 0 : 1;
}
