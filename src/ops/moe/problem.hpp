// The checked calls of a mixture of experts. A slot is one choice of one token.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

// One float for each slot, densely.
struct SlotNumbers {
  char* data = nullptr;
  DType dtype = DType::float32;

  FUSENORM_INLINE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] FUSENORM_INLINE float read(int64_t slot) const {
    if (dtype == DType::float32) return reinterpret_cast<const float*>(data)[slot];
    const uint32_t code = reinterpret_cast<const uint16_t*>(data)[slot];
    return dtype == DType::float16 ? decode<Float16, float>(code)
                                   : reinterpret_bits<float>(code << 16);
  }

  FUSENORM_INLINE void write(int64_t slot, float value) const {
    if (dtype == DType::float32) {
      reinterpret_cast<float*>(data)[slot] = value;
    } else {
      reinterpret_cast<uint16_t*>(data)[slot] =
          static_cast<uint16_t>(dtype == DType::float16 ? encode<Float16, uint32_t>(value)
                                                        : encode_bfloat16<uint32_t>(value));
    }
  }
};

struct Offsets {
  const std::int32_t* ends = nullptr;
  int experts = 0;

  [[nodiscard]] FUSENORM_INLINE int64_t total() const { return ends[experts - 1]; }

  // `experts` for a row after the last one's.
  [[nodiscard]] FUSENORM_INLINE int expert_of(int64_t row) const {
    int low = 0;
    for (int high = experts; low < high;) {
      const int middle = (low + high) / 2;
      if (ends[middle] <= row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

struct MoeRoute {
  Extent extent{.rows = 1, .width = 1};
  const char* ids = nullptr;
  std::int32_t *rows = nullptr, *ends = nullptr;
  int slots = 0, experts = 0;
  bool wide = false;  // int64

  // -1 for a choice that is skipped.
  [[nodiscard]] FUSENORM_INLINE int expert_of(int64_t slot) const {
    const int64_t id = wide ? reinterpret_cast<const int64_t*>(ids)[slot]
                            : reinterpret_cast<const std::int32_t*>(ids)[slot];
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }
};

struct Routed {
  Extent tokens, permuted;
  const std::int32_t* rows = nullptr;
  Offsets offsets;
  SlotNumbers weights;
  int choices = 1;

  // Whatever the routing holds, this is a permuted row or -1.
  [[nodiscard]] FUSENORM_INLINE int64_t row_of(int64_t slot) const {
    const int64_t row = rows[slot];
    return row >= 0 && row < permuted.rows ? row : -1;
  }
};

// A permute, or with weights the backward pass of a combine. Its extent is the permuted rows.
struct MoeScatter : Routed {
  Extent extent;
  Stream x, y;
  Sink sink;
  SlotNumbers dweights;
  Divisor per_token;
  const uint8_t* taken = nullptr;  // on the CPU: for each row, whether a slot has it
};

// Its extent is the tokens.
struct MoeCombine : Routed {
  Extent extent;
  Stream y, out;
};

struct MoeBias {
  Extent extent;
  Stream y, bias;
  Offsets offsets;
};

}  // namespace fusenorm
