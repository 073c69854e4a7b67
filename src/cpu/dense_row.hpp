// A dense row of whole vectors and of a known dtype, which stages can read where it lies.
#pragma once

#include "cpu/row.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

template <class Type>
struct DenseRow : Row {
  static constexpr int64_t size = sizeof(typename Type::Storage), line = 64 / size;

  static bool takes(const Extent& extent, const Stream& stream, DType dtype) {
    return extent.width % line == 0 && stream && stream.dtype == dtype &&
           stream.column_stride == size;
  }

  // The stream's row as a function of the column, without a buffer.
  [[nodiscard]] FUSENORM_INLINE auto view(const Stream& stream) const {
    return [source = extent.row_start(stream, row), ahead = to_next_row(stream)](int64_t column) {
      if (column % line == 0) __builtin_prefetch(source + ahead + column * size, 0, 2);
      return unpack(Type{}, source + column * size);
    };
  }

  // An output that no cache could keep goes past them, so its old contents need not be read first.
  // Call `finish_streaming` after the last row.
  template <class Source>
  FUSENORM_INLINE void write(const Stream& stream, Source source) const {
    constexpr int64_t beyond_caches = 32 << 20;
    char* target = extent.row_start(stream, row);
    const int64_t width = extent.width;
    if (extent.rows * width * size < beyond_caches ||
        reinterpret_cast<std::uintptr_t>(target) % 64 != 0)
      return write_as<Type>(stream, source);
    for (int64_t first = 0; first < width; first += line) {
      for (int64_t column = first; column < first + line; column += lanes)
        store_streaming(target + column * size, pack(Type{}, source(column)));
    }
  }

  template <class Vector>
  static FUSENORM_INLINE void store_streaming(void* target, Vector vector) {
#ifdef __AVX2__
    if constexpr (sizeof vector == 16)
      return _mm_stream_si128(static_cast<__m128i*>(target), reinterpret_bits<__m128i>(vector));
    if constexpr (sizeof vector == 32)
      return _mm256_stream_si256(static_cast<__m256i*>(target), reinterpret_bits<__m256i>(vector));
#endif
#ifdef __AVX512F__
    if constexpr (sizeof vector == 64)
      return _mm512_stream_si512(static_cast<__m512i*>(target), reinterpret_bits<__m512i>(vector));
#endif
    store(target, vector);
  }

  // Orders those stores before whatever tells another thread that they are done.
  static void finish_streaming() {
#ifdef __AVX2__
    _mm_sfence();
#endif
  }
};

}  // namespace fusenorm::cpu::FUSENORM_ISA
