// All scale arithmetic and layout, for both back ends.
#pragma once

#include <cfloat>
#include <fusenorm/fp8.hpp>

#include "core/formats.hpp"

namespace fusenorm {

// By its bits: from a quotient that compares as infinite, GCC 13 infers a divisor of zero.
FUSENORM_INLINE float capped(float multiplier) {
  return reinterpret_bits<uint32_t>(multiplier) == infinity_bits ? FLT_MAX : multiplier;
}

// The scales of one tensor: a grid of rows by groups, with padding along both.
struct Scales {
  char* data = nullptr;
  int64_t rows = 0, padded_rows = 0;
  int64_t groups = 0, padded_groups = 0;
  int group_shift = 0;  // log2 of the columns in a group
  float min_amax = 0;
  float format_max = 0;
  ScaleLayout layout = ScaleLayout::row;
  bool power_of_two = false;
  bool fixed = false;
  bool per_row = false;
  Format format = Format::fp8;
  const float* global = nullptr;

  [[nodiscard]] FUSENORM_INLINE bool is_fp4() const { return format >= Format::nvfp4; }

  [[nodiscard]] FUSENORM_INLINE bool stores_exponents() const {
    return layout == ScaleLayout::packed_ue8m0 || layout == ScaleLayout::mx;
  }

  [[nodiscard]] FUSENORM_INLINE int64_t bytes() const {
    return fixed ? 4 : padded_rows * padded_groups * (stores_exponents() || is_fp4() ? 1 : 4);
  }

  [[nodiscard]] FUSENORM_INLINE char* address(int64_t row, int64_t group) const {
    if (layout == ScaleLayout::row) return data + 4 * (row * groups + group);
    if (!stores_exponents()) return data + 4 * (group * padded_rows + row);
    const int64_t word = group >> 2;
    const int64_t byte = group & 3;
    if (layout == ScaleLayout::packed_ue8m0) return data + 4 * (word * padded_rows + row) + byte;
    const int64_t tile = (row >> 7) * (padded_groups >> 2) + word;
    return data + 512 * tile + 16 * (row & 31) + 4 * ((row & 127) >> 5) + byte;
  }

  // A row past the last gets padding in place of `scale`, and a row's last group writes the
  // padding after it. So visiting padded_rows by groups writes every byte.
  FUSENORM_INLINE void write(int64_t row, int64_t group, float scale) const {
    char* target = address(row, group);
    if (!stores_exponents()) {
      *reinterpret_cast<float*>(target) = row < rows ? scale : 1.0F;
      return;
    }
    *target = static_cast<char>(row < rows ? reinterpret_bits<uint32_t>(scale) >> 23 : 0);
    if (group + 1 != groups) return;
    const int padding = static_cast<int>(padded_groups - groups);
    if (padding > 0) target[1] = 0;
    if (padding > 1) target[2] = 0;
    if (padding > 2) target[3] = 0;
  }

  // An FP4 scale carries its byte where a float has its exponent.
  FUSENORM_INLINE void write_fp4(int64_t row, int64_t group, float scale) const {
    if (layout == ScaleLayout::mx) return write(row, group, scale);
    data[row * groups + group] = static_cast<char>(reinterpret_bits<uint32_t>(scale) >> 23);
  }

  [[nodiscard]] FUSENORM_INLINE float read_any(int64_t row, int64_t group) const {
    if (!is_fp4()) return read(row, group);
    const char* source =
        layout == ScaleLayout::mx ? address(row, group) : data + row * groups + group;
    const uint32_t code = static_cast<uint8_t>(*source);
    return format == Format::nvfp4 ? decode<E4M3, float>(code) : from_exponent(code);
  }

  // A tensor of zeros has an infinite global scale, which would turn them into NaN.
  [[nodiscard]] FUSENORM_INLINE float global_scale() const { return capped(*global); }

  // What dequantised values are multiplied by last.
  [[nodiscard]] FUSENORM_INLINE float overall() const {
    return format == Format::nvfp4 ? 1.0F / global_scale() : 1.0F;
  }

  static FUSENORM_INLINE float from_exponent(uint32_t exponent) {
    if (exponent == 0) return 0x1p-127F;
    return reinterpret_bits<float>(exponent == 255 ? nan_bits : exponent << 23);
  }

  [[nodiscard]] FUSENORM_INLINE float fixed_scale() const {
    return *reinterpret_cast<float*>(data);
  }

  [[nodiscard]] FUSENORM_INLINE float read(int64_t row, int64_t group) const {
    if (fixed) return fixed_scale();
    const char* source = address(row, group);
    if (!stores_exponents()) return *reinterpret_cast<const float*>(source);
    return from_exponent(static_cast<uint8_t>(*source));
  }
};

struct GroupScale {
  float scale;       // what is stored
  float multiplier;  // what takes a value into FP8's range
};

// `largest` is the group's largest magnitude: an infinity or a NaN if the group holds one.
FUSENORM_INLINE GroupScale choose_scale(float largest, const Scales& scales) {
  if (reinterpret_bits<uint32_t>(largest) >= infinity_bits) {
    return {reinterpret_bits<float>(nan_bits), reinterpret_bits<float>(nan_bits)};
  }
  const float amax = larger(largest, scales.min_amax);
  const float scale = amax / scales.format_max;
  if (!scales.power_of_two) return {scale, scales.format_max / amax};
  // The floor on min_amax keeps both powers normal, so multiplying is an exact division.
  const uint32_t power = (reinterpret_bits<uint32_t>(scale) + 0x7FFFFFU) & infinity_bits;
  return {reinterpret_bits<float>(power), reinterpret_bits<float>((254U << 23) - power)};
}

// The same for INT8 and FP4. A multiplier that is NaN gives data of zeros.
class OtherScales {
 public:
  explicit FUSENORM_INLINE OtherScales(const Scales& scales)
      : format_(scales.format),
        sixth_(format_ == Format::nvfp4 ? scales.global_scale() * (1.0F / 6) : 0),
        overall_(scales.overall()) {}

  [[nodiscard]] FUSENORM_INLINE GroupScale choose(float largest) const {
    if (format_ == Format::int8) return int8(largest);
    return format_ == Format::nvfp4 ? nvfp4(largest, EncodeE4M3{}) : mxfp4(largest);
  }

  static FUSENORM_INLINE GroupScale int8(float largest) {
    if (!is_finite(largest)) return {nan(), nan()};
    return {largest / Int8::largest, capped(Int8::largest / largest)};
  }

  // `narrow` gives a float's E4M3 code.
  template <class Narrow>
  [[nodiscard]] FUSENORM_INLINE GroupScale nvfp4(float largest, Narrow narrow) const {
    if (!is_finite(largest)) return {carrying(0x7F), nan()};
    const uint32_t code = narrow(largest * sixth_);
    return {carrying(code), capped(1.0F / (decode<E4M3, float>(code) * overall_))};
  }

  // The exponent rises past a mantissa of 1.5 with "ceil", and from 1.75 on with "even".
  [[nodiscard]] FUSENORM_INLINE GroupScale mxfp4(float largest) const {
    if (!is_finite(largest)) return {carrying(255), nan()};
    const uint32_t carry = format_ == Format::mxfp4_ceil   ? 0x3FFFFF
                           : format_ == Format::mxfp4_even ? 0x200000
                                                           : 0;
    const uint32_t byte = larger((reinterpret_bits<uint32_t>(largest) + carry) >> 23, 2U) - 2;
    return {carrying(byte), carrying(254 - byte)};
  }

 private:
  struct EncodeE4M3 {
    FUSENORM_INLINE uint32_t operator()(float value) const { return encode<E4M3, uint32_t>(value); }
  };

  static FUSENORM_INLINE bool is_finite(float magnitude) {
    return reinterpret_bits<uint32_t>(magnitude) < infinity_bits;
  }
  static FUSENORM_INLINE float nan() { return reinterpret_bits<float>(nan_bits); }
  static FUSENORM_INLINE float carrying(uint32_t byte) {
    return reinterpret_bits<float>(byte << 23);
  }

  Format format_;
  float sixth_, overall_;  // of NVFP4's global scale
};

inline Scales lay_out_scales(int64_t rows, int64_t width, const Fp8Options& options) {
  Scales scales;
  scales.fixed = options.fixed_scale;
  scales.per_row = options.group == 0;
  scales.layout = options.layout;
  scales.power_of_two = options.power_of_two;
  scales.min_amax = options.min_amax;
  scales.format = options.format;
  scales.global = options.global_scale;
  scales.group_shift = scales.per_row ? 62 : __builtin_ctz(options.group);
  scales.rows = scales.padded_rows = rows;
  scales.groups = width == 0 ? 0 : ((width - 1) >> scales.group_shift) + 1;
  scales.padded_groups = scales.stores_exponents() ? round_up(scales.groups, 4) : scales.groups;
  if (options.layout == ScaleLayout::mx) {
    scales.padded_rows = round_up(rows, 128);
  } else if (options.layout != ScaleLayout::row && options.layout != ScaleLayout::column) {
    scales.padded_rows = round_up(rows, 4);
  }
  return scales;
}

}  // namespace fusenorm
