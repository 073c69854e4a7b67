// One thread's share of a row, and how it moves between memory and registers.
#pragma once

#include "cuda/variant.cuh"

namespace fusenorm::cuda {

// Vector j starts at column + j * step.
struct Tile {
  int64_t row;
  int64_t column;
  int step;
  int remaining;   // columns from `column` to the row's end; none in a row past the last
  bool last_pass;  // whether side effects are due: a streamed row is computed once for each pass

  [[nodiscard]] FUSENORM_DEVICE bool holds(int vector, int element = 0) const {
    return vector * step + element < remaining;
  }
};

template <int kVectors>
struct Values {
  float at[kVectors][vector_width];

  // Replaces each value v with function(v, the values at the same place in `others`...).
  template <class Function, class... Others>
  FUSENORM_DEVICE void update(Function function, const Others&... others) {
    FUSENORM_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i) at[j][i] = function(at[j][i], others.at[j][i]...);
    }
  }

  [[nodiscard]] FUSENORM_DEVICE Values unpack() const { return *this; }

  FUSENORM_DEVICE void scale(float factor) {
    update([&](float value) { return value * factor; });
  }

  FUSENORM_DEVICE void multiply(const Values& other) {
    update([](float value, float factor) { return value * factor; }, other);
  }

  FUSENORM_DEVICE void add(const Values& other) {
    update([](float value, float term) { return value + term; }, other);
  }
};

// A tile as it lies in memory. Keeping this apart from Values lets a kernel issue the loads of
// several streams before it waits for any.
template <class Type, int kVectors>
struct Packed {
  using Storage = typename Type::Storage;
  static constexpr int size = sizeof(Storage);
  static constexpr int per_word = 4 / size;
  static constexpr int words_per_vector = vector_width / per_word;

  uint32_t words[kVectors][words_per_vector];

  [[nodiscard]] FUSENORM_DEVICE uint32_t code(int vector, int element) const {
    return words[vector][element / per_word] >> (element % per_word * size * 8);
  }

  [[nodiscard]] FUSENORM_DEVICE Values<kVectors> unpack() const {
    Values<kVectors> values;
    FUSENORM_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i) values.at[j][i] = widen(code(j, i));
    }
    return values;
  }

  static FUSENORM_DEVICE Packed from(const Values<kVectors>& values) {
    Packed packed;
    FUSENORM_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      FUSENORM_UNROLL
      for (int k = 0; k < words_per_vector; ++k) {
        packed.words[j][k] = narrow(&values.at[j][k * per_word]);
      }
    }
    return packed;
  }

 private:
  static FUSENORM_DEVICE float widen(uint32_t code) {
    if constexpr (std::is_same_v<Type, Float32>) {
      return reinterpret_bits<float>(code);
    } else if constexpr (std::is_same_v<Type, BFloat16>) {
      return reinterpret_bits<float>(code << 16);
    } else if constexpr (std::is_same_v<Type, Float16>) {
      return widen_float16(static_cast<uint16_t>(code));
    } else {
      return decode<Type, float>(code & 0xFF);
    }
  }

  static FUSENORM_DEVICE uint32_t narrow(const float* values) {
    if constexpr (per_word == 1) {
      return reinterpret_bits<uint32_t>(values[0]);
    } else if constexpr (per_word == 2) {
      return pack_pair(Type{}, values[0], values[1]);
    } else {
      return pack_pair(Type{}, values[0], values[1]) | pack_pair(Type{}, values[2], values[3])
                                                           << 16;
    }
  }
};

template <class Variant>
FUSENORM_DEVICE char* row_start(const Extent& extent, const Stream& stream, int64_t row) {
  if constexpr (Variant::uniform) {
    const auto index = static_cast<uint32_t>(row);
    const auto middle_steps = static_cast<int>(extent.inner.divide_short(index));
    return stream.data + uint64_t{index} * static_cast<uint32_t>(stream.row_stride) +
           int64_t{middle_steps} * static_cast<int>(stream.middle_carry);
  } else {
    return extent.row_start(stream, row);
  }
}

// Elements that the tile does not hold read as zero.
template <class Variant, class Type, Reuse kReuse = Reuse::once>
FUSENORM_DEVICE Packed<Type, Variant::vectors> fetch(const char* row, const Stream& stream,
                                                     const Tile& tile) {
  using Result = Packed<Type, Variant::vectors>;
  Result packed{};
  const int64_t stride = Variant::ragged ? stream.column_stride : Result::size;
  const char* first = row + tile.column * stride;
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    const char* vector = first + j * tile.step * stride;
    if constexpr (Variant::ragged) {
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i) {
        using Code = std::conditional_t<Result::size == 4, uint32_t, typename Type::Storage>;
        uint32_t code = 0;
        if (tile.holds(j, i)) code = *reinterpret_cast<const Code*>(vector + i * stride);
        packed.words[j][i / Result::per_word] |= code << (i % Result::per_word * Result::size * 8);
      }
    } else if constexpr (Result::size == 1) {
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

template <class Variant, class Type>
FUSENORM_DEVICE void store_as(const Extent& extent, const Stream& stream, const Tile& tile,
                              const Values<Variant::vectors>& values) {
  using Source = Packed<Type, Variant::vectors>;
  const Source packed = Source::from(values);
  const int64_t stride = Variant::ragged ? stream.column_stride : Source::size;
  char* first = row_start<Variant>(extent, stream, tile.row) + tile.column * stride;
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    char* vector = first + j * tile.step * stride;
    if constexpr (Variant::ragged) {
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i) {
        using Code = std::conditional_t<Source::size == 4, uint32_t, typename Type::Storage>;
        if (tile.holds(j, i)) {
          *reinterpret_cast<Code*>(vector + i * stride) = static_cast<Code>(packed.code(j, i));
        }
      }
    } else if (tile.holds(j)) {
      if constexpr (Source::size == 1) store_8_bytes(vector, packed.words[j]);
      if constexpr (Source::size >= 2) store_16_bytes(vector, packed.words[j]);
      if constexpr (Source::size == 4) store_16_bytes(vector + 16, packed.words[j] + 4);
    }
  }
}

// Loads and stores of one tile, in whatever dtype each stream has.
template <class Variant>
struct TileAccess {
  using Floats = Values<Variant::vectors>;

  const Extent& extent;
  const Tile& tile;

  [[nodiscard]] FUSENORM_DEVICE Floats load(const Stream& stream) const {
    Floats values;
    const char* row = row_start<Variant>(extent, stream, tile.row);
    Variant::with_type(stream.dtype, [&](auto type) {
      values = fetch<Variant, decltype(type)>(row, stream, tile).unpack();
    });
    return values;
  }

  // Call unpack() on the result once every load is issued. Without a known dtype there is no
  // packed form to hold, and this waits for the data.
  [[nodiscard]] FUSENORM_DEVICE auto start_load(const Stream& stream) const {
    if constexpr (Variant::uniform) {
      const char* row = row_start<Variant>(extent, stream, tile.row);
      return fetch<Variant, typename Variant::Type>(row, stream, tile);
    } else {
      return load(stream);
    }
  }

  // Hands a weight's values to `use` inside the branch on its dtype, so that they need not all be
  // in registers at once.
  template <class Function>
  FUSENORM_DEVICE void with_weight(const Stream& stream, Function use) const {
    Variant::with_weight_type(stream.dtype, [&](auto type) {
      use(fetch<Variant, decltype(type), Reuse::often>(stream.data, stream, tile).unpack());
    });
  }

  FUSENORM_DEVICE void store(const Stream& stream, const Floats& values) const {
    Variant::with_type(stream.dtype, [&](auto type) {
      store_as<Variant, decltype(type)>(extent, stream, tile, values);
    });
  }

  // Starts an optional stream on its way to L2, at no cost in registers.
  FUSENORM_DEVICE void prefetch(const Stream& stream) const {
    if (!stream) return;
    Variant::with_type(stream.dtype, [&]<class Type>(Type) {
      const int64_t stride =
          Variant::ragged ? stream.column_stride : sizeof(typename Type::Storage);
      const char* first = row_start<Variant>(extent, stream, tile.row) + tile.column * stride;
      FUSENORM_UNROLL
      for (int j = 0; j < Variant::vectors; ++j) {
        if (tile.holds(j)) prefetch_to_l2(first + j * tile.step * stride);
      }
    });
  }
};

template <class Variant>
FUSENORM_DEVICE void round_to(DType dtype, Values<Variant::vectors>& values) {
  Variant::with_type(dtype, [&](auto type) {
    values = Packed<decltype(type), Variant::vectors>::from(values).unpack();
  });
}

}  // namespace fusenorm::cuda
