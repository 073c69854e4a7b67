// Attention over a cache. It takes as many tokens at a time as a vector has lanes.
#include <cmath>

#include "cpu/row.hpp"
#include "ops/decode_attention/logits.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {
namespace {

constexpr int pitch = DecodeAttention::most_width;
constexpr int team_heads = DecodeAttention::team_heads;

Stream stream_at(const char* data, DType dtype, int64_t column_stride) {
  return {.data = const_cast<char*>(data), .column_stride = column_stride, .dtype = dtype};
}

Stream head_of(const Heads& heads, int64_t row, int head) {
  return stream_at(heads.at(row, head, 0), heads.dtype, heads.column_stride);
}

float sum_of_lanes(Floats values) {
  for (int left = lanes; left > 1; left /= 2) values = add_neighbours(values, values);
  return values[0];
}

// One key head of one row.
struct Walk {
  const DecodeAttention& problem;
  const Row& head;
  int64_t row;
  History history;
  Buffer keys, values, queries, sums;

  [[nodiscard]] Stream slot(const char* newest, int64_t back) const {
    const DType dtype = problem.cache_dtype;
    return stream_at(newest - back * problem.slot_bytes(), dtype, size_of(dtype));
  }

  void append(const Heads& source, int key_head, const char* newest) const {
    head.read_into(head_of(source, row, key_head), keys);
    head.write(slot(newest, 0), keys);
  }

  // Adds the tokens in `keys` and `values` to one query head's softmax.
  void take(int query_head, int back, int tokens, Buffer query, Buffer sum, float& top,
            float& total) const {
    Floats products[1] = {};
    for (int token = 0; token < tokens; ++token) {
      Floats terms{};
      head.each([&](int64_t at) { terms += query(at) * keys(token * pitch + at); });
      products[0][token] = sum_of_lanes(terms);
    }
    Logits<Math>::from_products(problem, products);
    if (problem.bias != nullptr) {
      for (int token = 0; token < tokens; ++token)
        products[0][token] += problem.bias_at(query_head, back + token);
    }
    const Floats logits = keep_first(tokens, products[0], -INFINITY);
    const float before = top;
    for (int token = 0; token < tokens; ++token) top = larger<float>(top, logits[token]);
    const Floats weights = Math::exp2(logits - top), fading = Math::exp2(splat(before - top));
    total = total * fading[0] + sum_of_lanes(weights);
    head.each([&](int64_t at) {
      Floats added{};
      for (int token = 0; token < tokens; ++token)
        added += weights[token] * values(token * pitch + at);
      sum.put(at, sum(at) * fading + added);
    });
  }

  void finish(int query_head, Buffer sum, float top, float total) const {
    Floats sink = splat(-INFINITY);
    if (problem.sinks.data != nullptr) {
      Row{{.rows = 1, .width = 1}, 0}.read(head_of(problem.sinks, 0, query_head),
                                           [&](int64_t, Floats read) { sink = splat(read[0]); });
    }
    const Floats factor = history.key == nullptr
                              ? splat(NAN)
                              : Logits<Math>::normaliser(splat(top), splat(total), sink);
    Row{head.extent, row * problem.key_heads * problem.group + query_head}.write(
        problem.out, [&](int64_t at) { return sum(at) * factor; });
  }

  void attend(int first_head, int heads) const {
    float tops[team_heads], totals[team_heads] = {};
    for (int h = 0; h < heads; ++h) {
      tops[h] = DecodeAttention::no_top;
      head.read_into(head_of(problem.q, row, first_head + h), queries.from(h * pitch));
      head.each([&](int64_t at) { sums.put(h * pitch + at, Floats{}); });
    }
    for (int back = 0; back < history.length; back += lanes) {
      const int tokens = smaller(lanes, history.length - back);
      for (int token = 0; token < tokens; ++token) {
        head.read_into(slot(history.key, back + token), keys.from(token * pitch));
        head.read_into(slot(history.value, back + token), values.from(token * pitch));
      }
      for (int h = 0; h < heads; ++h)
        take(first_head + h, back, tokens, queries.from(h * pitch), sums.from(h * pitch), tops[h],
             totals[h]);
    }
    for (int h = 0; h < heads; ++h)
      finish(first_head + h, sums.from(h * pitch), tops[h], totals[h]);
  }
};

}  // namespace

template <>
void kernel(const DecodeAttention& problem, const Task& task) {
  const Extent one_head{.rows = 1, .width = problem.width};
  const Row head{one_head, 0};
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const int64_t row = index / problem.key_heads;
    const auto key_head = static_cast<int>(index % problem.key_heads);
    Whereabouts whereabouts{};
    for (unsigned i = 0; i < Whereabouts::count; ++i) problem.read(whereabouts, i, row);
    const Walk walk{problem,
                    head,
                    row,
                    problem.history(whereabouts, row, key_head),
                    {task.buffer(0)},
                    {task.buffer(1)},
                    {task.buffer(2)},
                    {task.buffer(3)}};
    if (problem.has_new_token() && walk.history.key != nullptr) {
      walk.append(problem.k, key_head, walk.history.key);
      walk.append(problem.v, key_head, walk.history.value);
    }
    for (int done = 0; done < problem.group; done += team_heads)
      walk.attend(key_head * problem.group + done, smaller(team_heads, problem.group - done));
  }
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
