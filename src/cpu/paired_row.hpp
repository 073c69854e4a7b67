// A bfloat16 row that keeps two neighbouring elements to a lane, as memory does.
//
// Its buffers hold a vector of even columns, then one of the odd columns between them. That order
// needs no shuffles to load, to store, or to add neighbours, and element-wise steps do not mind it.
// Its rounding could turn a NaN with low bits into a number, so float32 operands are `cleaned`.
#pragma once

#include "cpu/row.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

struct PairedRow {
  static constexpr int64_t step = int64_t{2} * lanes;
  // Columns for one prefetch: a cache line, or two steps if that is less.
  static constexpr int64_t line = smaller<int64_t>(32, 2 * step);

  Row plain;

  template <class... Streams>
  static bool takes(const Extent& extent, const Streams&... streams) {
    return extent.width % step == 0 &&
           ((!streams || (streams.dtype == DType::bfloat16 && streams.column_stride == 2)) && ...);
  }

  // Reorders a buffer that a plain row has filled.
  static void arrange(const Extent& extent, Buffer buffer) {
    for (int64_t column = 0; column < extent.width; column += step) {
      const Floats first = cleaned(buffer(column)), second = cleaned(buffer(column + lanes));
      buffer.put(column, every_other<0>(first, second));
      buffer.put(column + lanes, every_other<1>(first, second));
    }
  }

  // Back to the order of the columns.
  static void restore(const Extent& extent, Buffer buffer) {
    for (int64_t column = 0; buffer.data != nullptr && column < extent.width; column += step) {
      const Floats even = buffer(column), odd = buffer(column + lanes);
      buffer.put(column, alternating<0>(even, odd));
      buffer.put(column + lanes, alternating<1>(even, odd));
    }
  }

  // The stream's row as a function of the column, without a buffer: it costs one instruction.
  [[nodiscard]] FUSENORM_INLINE auto view(const Stream& stream) const {
    const char* source = plain.extent.row_start(stream, plain.row);
    return [source, ahead = plain.to_next_row(stream)](int64_t column) {
      const bool even = (column & lanes) == 0;
      const char* address = source + 2 * (even ? column : column - lanes);
      if (column % line == 0) __builtin_prefetch(address + ahead, 0, 2);
      const auto pairs = load<Words>(address);
      return reinterpret_bits<Floats>(even ? pairs << 16 : pairs & 0xFFFF0000U);
    };
  }

  template <class Use>
  FUSENORM_INLINE void read(const Stream& stream, Use use) const {
    each([=, values = view(stream)](int64_t column) { use(column, values(column)); });
  }

  void read_into(const Stream& stream, Buffer buffer) const {
    read(stream, [=](int64_t column, Floats values) { buffer.put(column, values); });
  }

  template <class Source>
  FUSENORM_INLINE void write(const Stream& stream, Source source) const {
    char* target = plain.extent.row_start(stream, plain.row);
    each_step([&, ahead = plain.to_next_row(stream)](int64_t column) {
      if (column % line == 0) __builtin_prefetch(target + ahead + 2 * column, 0, 2);
      store(target + 2 * column, round_pairs(source(column), source(column + lanes)));
    });
  }

  template <class Step>
  FUSENORM_INLINE void each(Step visit) const {
    each_step([&](int64_t column) {
      visit(column);
      visit(column + lanes);
    });
  }

  template <class Terms>
  [[nodiscard]] float sum(Terms terms, Buffer scratch) const {
    const auto neighbours = [=](int64_t pair) { return terms(2 * pair) + terms(2 * pair + lanes); };
    return pairwise_sum(plain.extent.width / 2, neighbours, scratch);
  }

 private:
  using Halves = uint16_t __attribute__((vector_size(4 * lanes)));

  // A line at a time, so that the compiler knows which steps prefetch.
  template <class Step>
  FUSENORM_INLINE void each_step(Step visit) const {
    const int64_t width = plain.extent.width;
    int64_t column = 0;
    for (; column + line <= width; column += line) {
      visit(column);
      if constexpr (step < line) visit(column + step);
    }
    if (step < line && column < width) visit(column);
  }

  // The lower halves of a's lanes under the upper halves of b's.
  static FUSENORM_INLINE Halves blend(Words a, Words b) {
    return [&]<int... kHalf>(std::integer_sequence<int, kHalf...>) {
      return __builtin_shufflevector(reinterpret_bits<Halves>(a), reinterpret_bits<Halves>(b),
                                     (kHalf + kHalf % 2 * step)...);
    }(std::make_integer_sequence<int, step>{});
  }

  static FUSENORM_INLINE Halves round_pairs(Floats even, Floats odd) {
    const auto a = reinterpret_bits<Words>(even), b = reinterpret_bits<Words>(odd);
    const Halves kept = blend(a >> 16, b), dropped = blend(a, b << 16);
#if defined(__AVX2__) && !defined(__AVX512F__)
    // AVX2 cannot compare unsigned numbers. The top bit of this saturated difference rounds up.
    const __m256i lowered =
        _mm256_subs_epu16(reinterpret_bits<__m256i>(dropped), reinterpret_bits<__m256i>(~kept & 1));
    return kept + (reinterpret_bits<Halves>(lowered) >> 15);
#else
    return kept - reinterpret_bits<Halves>((dropped | (kept & 1)) > 0x8000);  // true is -1
#endif
  }
};

}  // namespace fusenorm::cpu::FUSENORM_ISA
