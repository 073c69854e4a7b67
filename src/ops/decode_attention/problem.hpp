// Attention of one new token over a cache. It is private to the Python package, whose
// _ops/attention/decode.py describes the arguments.
#pragma once

#include <cfloat>
#include <numbers>
#include <optional>

#include "core/problems.hpp"

namespace fusenorm {

struct DecodeArguments {
  ConstView q, k, v, table, position, starts, sinks, bias;
  DType cache_dtype = DType::float32;
  float scale = 1;
  int64_t window = 0;  // 0 for none
  std::optional<float> softcap;
};

// It needs a workspace of `decode_workspace_bytes`.
void decode_attention(const DecodeArguments& arguments, const View& out, const Context& context);
std::size_t decode_workspace_bytes(const ConstView& q, const ConstView& k, Device device);

// [batch, heads, width], with strides in bytes.
struct Heads {
  const char* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, column_stride = 0;
  DType dtype = DType::float32;

  [[nodiscard]] FUSENORM_INLINE const char* at(int64_t row, int head, int column) const {
    return data + row * batch_stride + head * head_stride + column * column_stride;
  }
};

// What a row needs from memory: the four numbers of `table`, the position, and the row's start.
struct Whereabouts {
  static constexpr unsigned count = 6;
  int64_t numbers[count];
};

// The part of the cache that one key head of one row attends to. Both devices walk it backwards.
struct History {
  char *key = nullptr, *value = nullptr;  // the new token's slots, or null if it has none
  int length = 0;                         // in tokens, with the new one
};

struct DecodeAttention {
  static constexpr int most_width = 256;
  static constexpr int team_heads = 8;  // query heads that share one pass over their keys
  static constexpr int64_t scratch_width = 16 * most_width;
  // The largest logit before any is seen. It is finite, so that two of them can be subtracted.
  static constexpr float no_top = -FLT_MAX;

  Extent extent;  // a "row" for each key head of each row, `scratch_width` wide
  Heads q, k, v, sinks;
  Stream out;  // a row for each query head of each row
  const int64_t *table = nullptr, *position = nullptr, *starts = nullptr;
  float* workspace = nullptr;
  int64_t window = 0;
  int key_heads = 0, group = 0, width = 0;
  DType cache_dtype = DType::float32;
  // A logit, in powers of two, is outer * q.k, or if capped outer * tanh(inner * q.k).
  bool capped = false;
  float inner = 1, outer = 1;
  const float* bias = nullptr;  // a row for each query head
  int bias_width = 0;

  // Else the cache is only read, and each row has a position of its own.
  [[nodiscard]] FUSENORM_INLINE bool has_new_token() const { return k.data != nullptr; }

  // In powers of two, for the token that lies `back` before the new one.
  [[nodiscard]] FUSENORM_INLINE float bias_at(int head, int back) const {
    const int column = larger(bias_width - 1 - back, 0);
    return bias[int64_t{head} * bias_width + column] * std::numbers::log2e_v<float>;
  }

  [[nodiscard]] FUSENORM_INLINE int slot_bytes() const { return width * size_of(cache_dtype); }

  // The read is volatile since a GPU makes it twice, and the second must not come from L1.
  FUSENORM_INLINE void read(Whereabouts& whereabouts, unsigned index, int64_t row) const {
    const volatile int64_t* source = index < 4    ? table + index
                                     : index == 4 ? position + (has_new_token() ? 0 : row)
                                                  : starts + row;
    whereabouts.numbers[index] = *source;
  }

  [[nodiscard]] FUSENORM_INLINE History history(const Whereabouts& whereabouts, int64_t row,
                                                int key_head) const {
    const auto [keys, values, capacity, first, now, start] = whereabouts.numbers;
    const int64_t slot = now - first;
    if (slot < 0 || slot >= capacity || keys == 0 || values == 0 || (keys | values) % 16 != 0)
      return {};
    const int64_t offset = ((row * key_heads + key_head) * capacity + slot) * slot_bytes();
    const int64_t length = smaller(now - larger(start, first) + 1, window);
    return {reinterpret_bits<char*>(keys + offset), reinterpret_bits<char*>(values + offset),
            static_cast<int>(larger<int64_t>(length, 0))};
  }
};

}  // namespace fusenorm
