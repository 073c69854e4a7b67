// The checked call that dequantises 4-bit weights.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

struct DequantizeFourBit {
  static constexpr int64_t stretch = 4096;  // holds whole blocks of every size

  Extent extent;  // the work, as one "row" a stretch. The last one may be cut short.
  int64_t count = 0;
  Stream out;
  const uint8_t *data = nullptr, *scale_codes = nullptr;
  const float *scales = nullptr, *scale_table = nullptr, *scale_offset = nullptr;
  int block_shift = 0, scale_block_shift = 0;
  DType rounding = DType::float32;  // float32 wherever rounding would change nothing
  float values[16] = {};            // of the codes

  template <bool kNested>
  [[nodiscard]] FUSENORM_INLINE float scale_at(int64_t element) const {
    const int64_t block = element >> block_shift;
    if constexpr (!kNested) return scales[block];
    return scale_table[scale_codes[block]] * scales[block >> scale_block_shift] + *scale_offset;
  }
};

// Where the code of a word's `index`th value starts.
FUSENORM_INLINE constexpr unsigned code_shift(unsigned index) { return 4 * (index ^ 1U); }

}  // namespace fusenorm
