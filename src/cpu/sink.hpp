// The last stage of every forward kernel: store the row, quantise it, or both.
#pragma once

#include "cpu/row.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

// Compared as integers, a NaN is larger than an infinity, which is larger than any number.
FUSENORM_INLINE Floats larger_magnitude(Floats a, Floats b) {
  return reinterpret_bits<Integers>(a) > reinterpret_bits<Integers>(b) ? a : b;
}

inline float largest_magnitude(Buffer values, int64_t first, int64_t end) {
  Floats largest{};
  for (; first + lanes <= end; first += lanes) {
    largest = larger_magnitude(largest, Math::absolute(values(first)));
  }
  if (first < end) {
    const Floats tail = keep_first(static_cast<int>(end - first), values(first), 0);
    largest = larger_magnitude(largest, Math::absolute(tail));
  }
  for (int left = lanes; left > 1; left /= 2) {
    largest = larger_magnitude(every_other<0>(largest, largest), every_other<1>(largest, largest));
  }
  return largest[0];
}

// `values` are already rounded to the output dtype.
inline void quantize_row(const Sink& sink, const Row& row, Buffer values, float* multipliers) {
  const Scales& scales = sink.scales;
  const auto cast = [&](auto scaled) {
    with_format(sink.fp8.dtype, [&]<class Type>(Type) { row.write_as<Type>(sink.fp8, scaled); });
  };
  if (scales.fixed) {
    // The cast would saturate an infinity.
    cast([=, multiplier = capped(1.0F / scales.fixed_scale())](int64_t column) {
      const Floats value = values(column);
      return Math::absolute(value) < reinterpret_bits<float>(infinity_bits)
                 ? value * multiplier
                 : splat(reinterpret_bits<float>(nan_bits));
    });
    return;
  }
  const int shift = scales.group_shift;
  const OtherScales others(scales);
  for (int64_t group = 0; group < scales.groups; ++group) {
    const int64_t end = smaller((group + 1) << shift, row.extent.width);
    const float largest = largest_magnitude(values, group << shift, end);
    const GroupScale chosen =
        scales.format == Format::fp8 ? choose_scale(largest, scales) : others.choose(largest);
    if (scales.is_fp4()) {
      scales.write_fp4(row.row, group, chosen.scale);
    } else {
      scales.write(row.row, group, chosen.scale);
    }
    multipliers[group] = chosen.multiplier;
  }
  const auto scaled = [=](int64_t column) { return values(column) * multipliers[column >> shift]; };
  if (scales.is_fp4()) {
    Row{halved(row.extent), row.row}.write_as<Codes>(sink.fp8, [=](int64_t byte) {
      const auto first = encode_e2m1<Words>(scaled(2 * byte));
      const auto second = encode_e2m1<Words>(scaled(2 * byte + lanes));
      return reinterpret_bits<Floats>(every_other<0>(first, second) | every_other<1>(first, second)
                                                                          << 4);
    });
  } else {
    cast(scaled);
  }

  if (row.row + 1 != scales.rows) return;
  for (int64_t padding = scales.rows; padding < scales.padded_rows; ++padding) {
    for (int64_t group = 0; group < scales.groups; ++group) scales.write(padding, group, 0);
  }
}

// `source` may read `first_scratch`, but only at the column that it is asked for.
template <class Source>
void write_row(const Sink& sink, const Row& row, Source source, Buffer first_scratch,
               Buffer second_scratch) {
  if (!sink.fp8) return row.write(sink.plain, source);
  row.each([=, rounding = sink.rounding](int64_t column) {
    first_scratch.put(column, round_to(rounding, source(column)));
  });
  if (sink.plain) row.write(sink.plain, first_scratch);
  quantize_row(sink, row, first_scratch, second_scratch.data);
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
