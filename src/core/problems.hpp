// The parts of a problem: a checked call, reduced to the plain struct that both back ends take.
#pragma once

#include <fusenorm/fusenorm.hpp>

#include "core/scales.hpp"

namespace fusenorm {

// Divides numbers below 2^63 by a constant, with a multiplication: a GPU has no divider.
struct Divisor {
  uint64_t magic = 0;
  uint32_t short_magic = 0;
  int shift = 0;

  static Divisor of(int64_t divisor) {
    const auto value = static_cast<uint64_t>(divisor);
    const int shift = value == 1 ? 0 : 64 - __builtin_clzll(value - 1);
    const __uint128_t excess = (uint64_t{1} << shift) - value;
    const auto fraction = static_cast<uint64_t>((excess << 64) / value);
    return {fraction + 1, static_cast<uint32_t>(fraction >> 32) + 1, shift};
  }

  // For numbers below 2^31.
  [[nodiscard]] FUSENORM_INLINE uint32_t divide_short(uint32_t number) const {
    return (static_cast<uint32_t>(uint64_t{number} * short_magic >> 32) + number) >> shift;
  }

  [[nodiscard]] FUSENORM_INLINE int64_t divide(int64_t number) const {
    const auto value = static_cast<uint64_t>(number);
    const auto high = static_cast<uint64_t>(static_cast<__uint128_t>(value) * magic >> 64);
    return static_cast<int64_t>((high + value) >> shift);
  }
};

// One tensor's rows. Strides count bytes. A weight is a stream whose rows are all the same.
struct Stream {
  char* data = nullptr;
  int64_t row_stride = 0;
  // What each step of the middle and of the outer leading index adds to row * row_stride.
  int64_t middle_carry = 0, outer_carry = 0;
  int64_t column_stride = 0;
  DType dtype = DType::float32;

  FUSENORM_INLINE explicit operator bool() const { return data != nullptr; }
};

// The shape that a call's streams share: rows, in up to three nested dimensions, by width.
struct Extent {
  int64_t rows = 0, width = 0;
  Divisor inner, middle;
  bool nested = false;

  [[nodiscard]] FUSENORM_INLINE char* row_start(const Stream& stream, int64_t row) const {
    char* start = stream.data + row * stream.row_stride;
    if (nested) {
      const int64_t middle_steps = inner.divide(row);
      start += middle_steps * stream.middle_carry;
      start += middle.divide(middle_steps) * stream.outer_carry;
    }
    return start;
  }

  // Of a stream with one number a row.
  template <class Number>
  [[nodiscard]] FUSENORM_INLINE Number& at(const Stream& stream, int64_t row) const {
    return *reinterpret_cast<Number*>(row_start(stream, row));
  }
};

// Steps 1 and 2 of a norm: the terms that add up to the row that is normalised.
struct Terms {
  Stream x, x2, residual;
  float x_scale = 1;
  bool round_sum = true;
};

// The last stage of every forward kernel.
struct Sink {
  Stream plain, fp8;
  Scales scales;
  DType rounding = DType::float32;
};

struct NormProblem {
  Extent extent;
  Terms terms;
  Stream weight;
  float* statistics = nullptr;
  float divisor = 1;            // the width, or 1 for the L2 norm
  float weight_offset = -0.0F;  // adding -0.0 changes no value, not even a zero's sign
  float out_scale = 1;
  bool centred = false;

  // A row's statistics: r, and after it the mean if centred.
  [[nodiscard]] FUSENORM_INLINE float* saved(int64_t row) const {
    return statistics + (centred ? 2 * row : row);
  }
};

// A gradient summed over the rows: kernels write partial rows of float32, and a second step adds
// those in order.
struct ColumnSum {
  float* partials = nullptr;
  Stream total;
};

struct ColumnSums {
  ColumnSum weight, bias;
  int64_t partial_rows = 0;
  int64_t pitch = 0;  // floats from one partial row to the next
  // Row r adds to total r % totals. Each total has `partial_rows` of its own, which alternate.
  int64_t totals = 1;

  FUSENORM_INLINE explicit operator bool() const { return weight.total || bias.total; }
};

}  // namespace fusenorm
