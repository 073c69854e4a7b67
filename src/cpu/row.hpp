// Moving a row between memory and vectors, and the pairwise sum.
//
// Stages hand each other a row as a function from a column to the Floats that start there. Lanes
// past the row's end hold anything, and whoever reduces or stores must leave them out.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

// A row of floats in scratch memory, padded to whole vectors.
struct Buffer {
  float* data;

  FUSENORM_INLINE Floats operator()(int64_t column) const { return load<Floats>(data + column); }
  [[nodiscard]] FUSENORM_INLINE Buffer from(int64_t column) const { return {data + column}; }
  FUSENORM_INLINE void put(int64_t column, Floats values) const { store(data + column, values); }
  FUSENORM_INLINE void add(int64_t column, Floats terms) const {
    put(column, (*this)(column) + terms);
  }
};

template <class Function>
FUSENORM_INLINE void with_type(DType dtype, Function function) {
  if (dtype == DType::bfloat16) return function(BFloat16{});
  if (dtype == DType::float16) return function(Float16{});
  function(Float32{});
}

template <class Function>
FUSENORM_INLINE void with_format(DType dtype, Function function) {
  if (dtype == DType::float8_e4m3) return function(E4M3{});
  if (dtype == DType::int8) return function(Int8{});
  function(E5M2{});
}

// That of FP4's bytes.
inline Extent halved(Extent extent) {
  extent.width /= 2;
  return extent;
}

template <class Terms>
float pairwise_sum(int64_t width, Terms terms, Buffer scratch);

// Row `row` of a problem's streams.
struct Row {
  const Extent& extent;
  int64_t row;

  // In bytes. Memory would idle during the other passes over this row, so each read and write
  // calls for the next row's lines.
  [[nodiscard]] FUSENORM_INLINE int64_t to_next_row(const Stream& stream) const {
    if (row + 1 >= extent.rows) return 0;
    return extent.row_start(stream, row + 1) - extent.row_start(stream, row);
  }

  // Calls use(column, values) along the row. Lanes past its end are zero.
  template <class Type, class Use>
  FUSENORM_INLINE void read_as(const Stream& stream, Use use) const {
    constexpr int64_t size = sizeof(typename Type::Storage);
    const char* source = extent.row_start(stream, row);
    const int64_t width = extent.width;
    const int64_t stride = stream.column_stride;
    const int64_t dense = stride == size ? width - width % lanes : 0;
    const int64_t ahead = to_next_row(stream);
    for (int64_t column = 0; column < dense; column += lanes) {
      __builtin_prefetch(source + ahead + column * size, 0, 2);
      use(column, unpack(Type{}, source + column * size));
    }
    for (int64_t column = dense; column < width; column += lanes) {
      char gathered[lanes * size] = {};
      for (int64_t lane = 0; lane < smaller<int64_t>(lanes, width - column); ++lane) {
        __builtin_memcpy(gathered + lane * size, source + (column + lane) * stride, size);
      }
      use(column, unpack(Type{}, gathered));
    }
  }

  template <class Type, class Source>
  FUSENORM_INLINE void write_as(const Stream& stream, Source source) const {
    constexpr int64_t size = sizeof(typename Type::Storage);
    char* target = extent.row_start(stream, row);
    const int64_t width = extent.width;
    const int64_t stride = stream.column_stride;
    const int64_t dense = stride == size ? width - width % lanes : 0;
    const int64_t ahead = to_next_row(stream);
#pragma GCC unroll 2
    for (int64_t column = 0; column < dense; column += lanes) {
      __builtin_prefetch(target + ahead + column * size, 0, 2);
      store(target + column * size, pack(Type{}, source(column)));
    }
    for (int64_t column = dense; column < width; column += lanes) {
      char packed[lanes * size];
      store(packed, pack(Type{}, source(column)));
      for (int64_t lane = 0; lane < smaller<int64_t>(lanes, width - column); ++lane) {
        __builtin_memcpy(target + (column + lane) * stride, packed + lane * size, size);
      }
    }
  }

  template <class Use>
  void read(const Stream& stream, Use use) const {
    with_type(stream.dtype, [&]<class Type>(Type) { read_as<Type>(stream, use); });
  }

  template <class Source>
  void write(const Stream& stream, Source source) const {
    with_type(stream.dtype, [&]<class Type>(Type) { write_as<Type>(stream, source); });
  }

  void read_into(const Stream& stream, Buffer buffer) const {
    read(stream, [=](int64_t column, Floats values) { buffer.put(column, values); });
  }

  // Calls step(column) for each vector of the row.
  template <class Step>
  FUSENORM_INLINE void each(Step step) const {
    const int64_t width = extent.width;
    for (int64_t column = 0; column < width; column += lanes) step(column);
  }

  template <class Terms>
  [[nodiscard]] float sum(Terms terms, Buffer scratch) const {
    return pairwise_sum(extent.width, terms, scratch);
  }
};

// One level of the pairwise tree: the sums of neighbours in a followed by b.
FUSENORM_INLINE Floats add_neighbours(Floats a, Floats b) {
  return every_other<0>(a, b) + every_other<1>(a, b);
}

// Two levels: the sums of each four neighbours in a, b, c and d.
FUSENORM_INLINE Floats add_neighbours(Floats a, Floats b, Floats c, Floats d) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Crossing between a vector's halves is slow, so that is left to one last step.
  const auto in_halves = [](Floats x, Floats y) {
    return _mm256_shuffle_ps(x, y, 0x88) + _mm256_shuffle_ps(x, y, 0xDD);
  };
  const Floats sums = in_halves(in_halves(a, b), in_halves(c, d));
  return __builtin_shufflevector(sums, sums, 0, 4, 1, 5, 2, 6, 3, 7);
#else
  return add_neighbours(add_neighbours(a, b), add_neighbours(c, d));
#endif
}

// Two levels of the tree over `count` terms, into `out`. Returns how many sums that leaves.
template <class Terms>
FUSENORM_INLINE int64_t add_fours(int64_t count, Terms terms, Buffer out) {
  constexpr int64_t step = int64_t{4} * lanes;
  const auto fold = [&](int64_t at, auto vector) {
    out.put(at / 4, add_neighbours(vector(at), vector(at + lanes), vector(at + step / 2),
                                   vector(at + step - lanes)));
  };
  int64_t at = 0;
  for (; at + step <= count; at += step) fold(at, terms);
  if (at < count) {
    fold(at, [&](int64_t column) {
      const auto left = static_cast<int>(count - column);
      return left > 0 ? keep_first(left, terms(column), -0.0F) : splat(-0.0F);
    });
  }
  return divide_up<int64_t>(count, 4);
}

template <class Terms>
float pairwise_sum(int64_t width, Terms terms, Buffer scratch) {
  int64_t count = add_fours(width, terms, scratch);
  while (count > lanes) count = add_fours(count, scratch, scratch);
  Floats total = scratch(0);
  for (int left = lanes; left > 1; left /= 2) total = add_neighbours(total, total);
  return total[0];
}

// A task's partial row for each total, zeroed. Its data is null if that sum is not wanted.
inline Buffer start_partial(const ColumnSum& sum, const ColumnSums& sums, const Task& task) {
  if (!sum.total) return {nullptr};
  const Buffer partial{sum.partials + task.index * sums.totals * sums.pitch};
  __builtin_memset(partial.data, 0, sums.totals * sums.pitch * sizeof(float));
  return partial;
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
