// How a tile comes from memory.
#pragma once

#include "cuda/tile.cuh"

namespace fusenorm::cuda {

// An element at a time, from address(vector, element). Those that the tile does not hold are zero,
// and with kWhole so is a vector that is cut short.
template <class Type, int kVectors, bool kWhole = false, class Address>
FUSENORM_DEVICE Packed<Type, kVectors> gather(const Tile& tile, Address address) {
  using Result = Packed<Type, kVectors>;
  Result packed{};
  FUSENORM_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    FUSENORM_UNROLL
    for (int i = 0; i < vector_width; ++i) {
      uint32_t code = 0;
      const char* source = address(j, i);
      if (tile.holds(j, kWhole ? vector_width - 1 : i))
        code = *reinterpret_cast<const typename Result::Code*>(source);
      packed.words[j][i / Result::per_word] += code << (i % Result::per_word * Result::size * 8);
    }
  }
  return packed;
}

// Adds to the whole vectors of a dense row the one that is cut short, if this thread has it.
template <class Type, int kVectors>
FUSENORM_DEVICE Packed<Type, kVectors> with_short_vector(Packed<Type, kVectors> packed,
                                                         const char* first, const Tile& tile) {
  using Result = Packed<Type, kVectors>;
  FUSENORM_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    if (!tile.ends_within(j)) continue;
    const auto last = gather<Type, 1>(
        tile.from(j), [&](int, int i) { return first + (j * tile.step + i) * Result::size; });
    FUSENORM_UNROLL
    for (int k = 0; k < Result::words_per_vector; ++k) packed.words[j][k] = last.words[0][k];
  }
  return packed;
}

// Elements that the tile does not hold read as zero; in a lean kernel, which masks them anyway,
// they may be anything.
template <class Variant, class Type, Reuse kReuse = Reuse::often>
FUSENORM_DEVICE Packed<Type, Variant::vectors> fetch(const char* row, const Stream& stream,
                                                     const Tile& tile) {
  using Result = Packed<Type, Variant::vectors>;
  const int64_t stride = Variant::ragged && !Variant::lean ? stream.column_stride : Result::size;
  const char* first = row + tile.column * stride;
  if constexpr (Variant::ragged) {
    const auto dense = [&](int j, int i) { return first + (j * tile.step + i) * Result::size; };
    if constexpr (Variant::lean)  // a whole vector's loads then share their predicate
      return with_short_vector(gather<Type, Variant::vectors, true>(tile, dense), first, tile);
    if (Variant::usual && stride == Result::size)  // offsets are then constants
      return gather<Type, Variant::vectors>(tile, dense);
    const char* next = nullptr;
    return gather<Type, Variant::vectors>(tile, [&](int j, int i) {
      return next = opaque(i == 0 ? first + j * tile.step * stride : next + stride);
    });
  }
  Result packed{};
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    const char* vector = first + j * tile.step * stride;
    if constexpr (Variant::lean && std::is_same_v<Type, BFloat16>) {  // in float16 this spills
      for (uint32_t& word : packed.words[j]) word = anything();
    }
    if constexpr (Result::size == 1) {
      if (tile.holds(j)) {
        const uint64_t bytes = *reinterpret_cast<const uint64_t*>(vector);
        packed.words[j][0] = static_cast<uint32_t>(bytes);
        packed.words[j][1] = static_cast<uint32_t>(bytes >> 32);
      }
    } else if constexpr (Result::size == 2) {
      load_16_bytes<kReuse>(vector, tile.holds(j), packed.words[j]);
    } else {
      // The two halves share their 32-byte sectors, so the second should find them in L1.
      load_16_bytes<Reuse::often>(vector, tile.holds(j), packed.words[j]);
      load_16_bytes<Reuse::often>(vector + 16, tile.holds(j), packed.words[j] + 4);
    }
  }
  return packed;
}

// The same for a weight. That tends to be aligned even beside ragged rows, and eight narrow loads
// take L1 as long as eight wide ones.
template <class Variant, class Type>
FUSENORM_DEVICE Packed<Type, Variant::vectors> fetch_weights(const char* row, const Stream& stream,
                                                             const Tile& tile) {
  constexpr int size = sizeof(typename Type::Storage);
  using Aligned = cuda::Variant<void, Variant::vectors>;
  if constexpr (Variant::ragged && Variant::lean) {  // its plan has checked
    Tile whole = tile;
    whole.remaining &= -vector_width;
    return with_short_vector(fetch<Aligned, Type>(row, stream, whole), row + tile.column * size,
                             tile);
  } else if constexpr (Variant::ragged) {
    bool whole = stream.column_stride == size &&
                 reinterpret_cast<std::uintptr_t>(row + tile.column * size) % 16 == 0;
    FUSENORM_UNROLL
    for (int j = 0; j < Variant::vectors; ++j) whole &= !tile.ends_within(j);
    if (whole) return fetch<Aligned, Type>(row, stream, tile);
  }
  return fetch<Variant, Type>(row, stream, tile);
}

// Streamed kernels load in every pass. Inlined there, this can double a file's build time.
template <bool kRagged>
FUSENORM_CALLED Values<general_vectors> load_by_call(const char* row, DType dtype, int64_t stride,
                                                     Tile tile) {
  using Untyped = Variant<void, general_vectors, Form::any, kRagged>;
  Values<general_vectors> values;
  Untyped::with_type(dtype, [&]<class Type>(Type) {
    values = fetch<Untyped, Type>(row, Stream{.column_stride = stride}, tile).unpack();
  });
  return values;
}

}  // namespace fusenorm::cuda
