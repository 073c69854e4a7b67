// The casts of FP8 products with row scales. They are private to the Python package, whose
// _ops/products/fp8_casts.py describes the arguments.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

std::size_t fp8_rows_workspace(const ConstView& x, Device device);
void fp8_rows(const ConstView& x, const ConstView& up, Activation kind, DType rounding,
              const View& data, const View& scales, const View& column_scales,
              const Context& context);
void fp8_columns(const ConstView& x, const ConstView& scales, const View& data,
                 const Context& context);
void fp8_rows_and_columns(const ConstView& x, const ConstView& largest,
                          const ConstView& column_scales, const View& data, const View& scales,
                          const View& transposed, const Context& context);

std::size_t fp8_gated_backward_workspace(const ConstView& gate, Device device);
void fp8_gated_backward(const ConstView& dy, const ConstView& gate, const ConstView& up,
                        Activation kind, const ConstView& scales, const View& dgate,
                        const View& dup, const View& transposed, const View& largest,
                        const View& column_scales, const Context& context);

inline constexpr int product_multiple = 16;               // of every size that an FP8 product takes
inline constexpr float no_limit = __builtin_huge_valf();  // for a gated activation

FUSENORM_INLINE GroupScale row_scale(float magnitude) {
  return choose_scale(magnitude, {.min_amax = 1e-30F, .format_max = E4M3::largest});
}

// A column's scale is that rounded up to a power of two, and this is its exponent byte. It rises
// with the magnitude, so the largest of several parts' bytes is the whole's.
FUSENORM_INLINE uint32_t scale_exponent(float magnitude) {
  const auto bits = reinterpret_bits<uint32_t>(magnitude);
  // 448 is 1.75 * 2^8, so a larger mantissa than that carries into the exponent.
  return bits >= infinity_bits ? 255 : larger((bits + 0x1FFFFFU) >> 23, 27U) - 8;
}

// The reciprocal of a column's scale, which is a power of two or a NaN.
FUSENORM_INLINE float multiplier_of(float scale) {
  const auto bits = reinterpret_bits<uint32_t>(scale);
  return reinterpret_bits<float>(bits >= infinity_bits ? nan_bits : (254U << 23) - bits);
}

// Each run of rows leaves the scale exponents of its columns, as one partial row of bytes.
struct Exponents {
  uint8_t* data = nullptr;
  int64_t rows = 0;
};

struct RowCast {
  Extent extent;  // with the rows of zeros that pad the data
  int64_t rows = 0;
  Stream x, up, data;  // with `up`, what is cast is act(x) * up, rounded to their dtype
  Activation kind = Activation::silu;
  DType rounding = DType::float32;  // which a float32 x goes through first
  float* scales = nullptr;
  Exponents exponents;
};

// The largest of the partial rows.
struct ColumnScales {
  Extent extent;  // one row
  Exponents exponents;
  float* scales = nullptr;
};

struct ColumnCast {
  Extent extent;  // of x, with the rows of zeros that pad the data
  int64_t rows = 0;
  Stream x, data;
  const float* scales = nullptr;
};

// Both copies from one read. It takes each row's largest magnitude, and writes that row's scale.
struct BothCasts {
  ColumnCast columns;
  Extent extent = columns.extent;
  Stream data;
  const float* largest = nullptr;
  float* scales = nullptr;
};

// Each run of columns leaves the largest magnitudes of its rows.
struct Maxima {
  float* data = nullptr;
  int64_t runs = 0;
};

// A gated activation's gradients, and the column cast of its result. In each run's exponents and
// maxima, those of dup follow those of dgate.
struct GatedCast {
  ColumnCast columns;  // whose x is the gate
  Extent extent = columns.extent;
  Stream up, dy, dgate, dup;
  Activation kind = Activation::silu;
  Exponents exponents;
  Maxima maxima;
};

// The largest of the runs.
struct RowMaxima {
  Extent extent;  // one row, with a column for each of a run's maxima
  Maxima maxima;
  float* largest = nullptr;
};

}  // namespace fusenorm
