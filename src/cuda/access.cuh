// How a tile moves between memory and registers.
#pragma once

#include "cuda/tile.cuh"

namespace fusenorm::cuda {

template <class Variant>
FUSENORM_DEVICE char* row_start(const Extent& extent, const Stream& stream, int64_t row) {
  if constexpr (Variant::usual) {
    return stream.data +
           uint64_t{static_cast<uint32_t>(row)} * static_cast<uint32_t>(stream.row_stride);
  } else if constexpr (Variant::uniform) {
    const auto index = static_cast<uint32_t>(row);
    const auto middle_steps = static_cast<int>(extent.inner.divide_short(index));
    return stream.data + uint64_t{index} * static_cast<uint32_t>(stream.row_stride) +
           int64_t{middle_steps} * static_cast<int>(stream.middle_carry);
  } else {
    return extent.row_start(stream, row);
  }
}

// An element at a time, from address(vector, element). Those that the tile does not hold are zero.
template <class Type, int kVectors, class Address>
FUSENORM_DEVICE Packed<Type, kVectors> gather(const Tile& tile, Address address) {
  using Result = Packed<Type, kVectors>;
  Result packed{};
  FUSENORM_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    FUSENORM_UNROLL
    for (int i = 0; i < vector_width; ++i) {
      uint32_t code = 0;
      const char* source = address(j, i);
      if (tile.holds(j, i)) code = *reinterpret_cast<const typename Result::Code*>(source);
      packed.words[j][i / Result::per_word] += code << (i % Result::per_word * Result::size * 8);
    }
  }
  return packed;
}

// Elements that the tile does not hold read as zero.
template <class Variant, class Type, Reuse kReuse = Reuse::often>
FUSENORM_DEVICE Packed<Type, Variant::vectors> fetch(const char* row, const Stream& stream,
                                                     const Tile& tile) {
  using Result = Packed<Type, Variant::vectors>;
  const int64_t stride = Variant::ragged ? stream.column_stride : Result::size;
  const char* first = row + tile.column * stride;
  if constexpr (Variant::ragged) {
    if (Variant::usual && stride == Result::size) {  // offsets are then constants
      return gather<Type, Variant::vectors>(
          tile, [&](int j, int i) { return first + (j * tile.step + i) * Result::size; });
    }
    const char* next = nullptr;
    return gather<Type, Variant::vectors>(tile, [&](int j, int i) {
      return next = opaque(i == 0 ? first + j * tile.step * stride : next + stride);
    });
  }
  Result packed{};
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    const char* vector = first + j * tile.step * stride;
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
  if constexpr (Variant::ragged) {
    constexpr int size = sizeof(typename Type::Storage);
    bool whole = stream.column_stride == size &&
                 reinterpret_cast<std::uintptr_t>(row + tile.column * size) % 16 == 0;
    FUSENORM_UNROLL
    for (int j = 0; j < Variant::vectors; ++j)
      whole &= tile.holds(j) == tile.holds(j, vector_width - 1);
    if (whole) return fetch<cuda::Variant<void, Variant::vectors>, Type>(row, stream, tile);
  }
  return fetch<Variant, Type>(row, stream, tile);
}

template <int kBytes>
FUSENORM_DEVICE void store_words(char* address, const uint32_t* words) {
  if constexpr (kBytes == 8) store_8_bytes(address, words);
  if constexpr (kBytes >= 16) store_16_bytes(address, words);
  if constexpr (kBytes == 32) store_16_bytes(address + 16, words + 4);
}

// The words that start `head` bytes into a vector and run on into the next lane's.
template <int kWords>
FUSENORM_DEVICE void run_on(const uint32_t (&own)[kWords], int head, uint32_t (&joined)[kWords]) {
  constexpr int extra = smaller(kWords, 4);
  uint32_t both[kWords + extra];
  FUSENORM_UNROLL
  for (int k = 0; k < kWords + extra; ++k)
    both[k] = k < kWords ? own[k] : shuffle_from_next(own[k % kWords]);
  FUSENORM_UNROLL
  for (int words = extra / 2; words > 0; words /= 2) {
    FUSENORM_UNROLL
    for (int k = 0; k + words < kWords + extra; ++k)
      both[k] = (head & 4 * words) != 0 ? both[k + words] : both[k];
  }
  FUSENORM_UNROLL
  for (int k = 0; k < kWords; ++k) joined[k] = funnel_shift(both[k], both[k + 1], head % 4 * 8);
}

// Every store crosses to L2 by itself, so eight narrow ones cost eight wide ones. In a dense row, a
// lane therefore writes the aligned words that start in its vector, and only the ends of a run of
// lanes go an element at a time. Where a team has several lanes, its whole warp must call this.
template <bool kDense, class Source>
FUSENORM_DEVICE void store_ragged(char* vector, int64_t stride, const Tile& tile,
                                  const Source& packed, int j) {
  constexpr unsigned bytes = vector_width * Source::size;
  const int lanes = tile.step / vector_width, left = tile.remaining - j * tile.step;
  int first = 0, end = smaller(larger(left, 0), vector_width);  // of the single elements
  if (stride == Source::size && lanes > 1) {
    const int lane = thread_x() & (lanes - 1);
    const auto address = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(vector));
    const unsigned head_bytes = -address % smaller(bytes, 16U);
    const int head = head_bytes / Source::size;  // the elements before the first aligned address
    uint32_t joined[Source::words_per_vector];
    run_on(packed.words[j], head_bytes, joined);
    if (lane > 0 && head <= left) first = head;
    if ((head == 0 || lane + 1 < lanes) && head + vector_width <= left) {
      store_words<bytes>(vector + head_bytes, joined);
      end = head;
    }
  }
  const unsigned singles = (1U << end) - (1U << first);
  FUSENORM_UNROLL
  for (int i = 0; i < vector_width; ++i) {
    using Code = typename Source::Code;
    if ((singles >> i & 1) != 0)
      *reinterpret_cast<Code*>(vector) = static_cast<Code>(packed.code(j, i));
    vector = kDense ? vector + stride : opaque(vector + stride);
  }
}

// A vector of float32 takes two stores, each of which would fill half a sector of L2. So two
// neighbouring lanes write the first one's vector together, and then the second one's. The whole
// warp must call this.
template <int kVectors>
FUSENORM_DEVICE void store_in_pairs(char* first, const Tile& tile, const Values<kVectors>& values) {
  const bool second = (thread_x() & 1) != 0;
  const int theirs = reinterpret_bits<int>(shuffle_xor(reinterpret_bits<float>(tile.remaining), 1));
  FUSENORM_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    uint32_t halves[2][4];
    FUSENORM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float low = values.at[j][i], high = values.at[j][i + 4];
      const float given = shuffle_xor(second ? low : high, 1);
      halves[0][i] = reinterpret_bits<uint32_t>(second ? given : low);
      halves[1][i] = reinterpret_bits<uint32_t>(second ? high : given);
    }
    const int64_t offset = int64_t{j} * tile.step * 4 - (second ? 16 : 0);
    if (j * tile.step < (second ? theirs : tile.remaining))
      store_16_bytes(first + offset, halves[0]);
    if (j * tile.step < (second ? tile.remaining : theirs))
      store_16_bytes(first + offset + 32, halves[1]);
  }
}

template <class Variant, class Type>
FUSENORM_DEVICE void store_as(const Extent& extent, const Stream& stream, const Tile& tile,
                              const Values<Variant::vectors>& values) {
  using Source = Packed<Type, Variant::vectors>;
  [[maybe_unused]] const Source packed = Source::from(values);
  const int64_t stride = Variant::ragged && !Variant::usual ? stream.column_stride : Source::size;
  char* first = row_start<Variant>(extent, stream, tile.row) + tile.column * stride;
  if constexpr (Variant::usual && !Variant::ragged && Source::size == 4) {
    store_in_pairs(first, tile, values);
  } else {
    FUSENORM_UNROLL
    for (int j = 0; j < Variant::vectors; ++j) {
      char* vector = first + j * tile.step * stride;
      if constexpr (Variant::ragged) {
        store_ragged<Variant::usual>(vector, stride, tile, packed, j);
      } else if (tile.holds(j)) {
        store_words<vector_width * Source::size>(vector, packed.words[j]);
      }
    }
  }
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

// Loads and stores of one tile, in whatever dtype each stream has.
template <class Variant>
struct TileAccess {
  using Floats = Values<Variant::vectors>;

  const Extent& extent;
  const Tile& tile;

  template <Reuse kReuse = Reuse::often>
  [[nodiscard]] FUSENORM_DEVICE Floats load(const Stream& stream) const {
    Floats values;
    const char* row = row_start<Variant>(extent, stream, tile.row);
    if constexpr (Variant::streamed) {
      values = load_by_call<Variant::ragged>(row, stream.dtype, stream.column_stride, tile);
    } else {
      Variant::with_type(stream.dtype, [&](auto type) {
        values = fetch<Variant, decltype(type), kReuse>(row, stream, tile).unpack();
      });
    }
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

  // Like start_load; but where that would wait and take the registers, unpack() does the load.
  [[nodiscard]] FUSENORM_DEVICE auto load_when_unpacked(const Stream& stream) const {
    struct Deferred {
      const TileAccess& access;
      const Stream& stream;
      [[nodiscard]] FUSENORM_DEVICE Floats unpack() const { return access.load(stream); }
    };
    if constexpr (Variant::uniform) {
      return start_load(stream);
    } else {
      return Deferred{*this, stream};
    }
  }

  // start_load for a usual call's weight.
  [[nodiscard]] FUSENORM_DEVICE auto start_weight(const Stream& stream) const {
    return fetch_weights<Variant, typename Variant::Type>(stream.data, stream, tile);
  }

  // Replaces each value with function(value, its weight).
  template <class Function>
  FUSENORM_DEVICE void weigh(Floats& values, const Stream& stream, Function function) const {
    weigh(values, stream.data, stream, function);
  }

  // The same for any row that many teams read. Four vectors of float32 do not fit the registers
  // beside the values, and come two at a time.
  template <class Function>
  FUSENORM_DEVICE void weigh(Floats& values, const char* row, const Stream& stream,
                             Function function) const {
    if constexpr (Variant::streamed) {
      return values.update(
          function, load_by_call<Variant::ragged>(row, stream.dtype, stream.column_stride, tile));
    }
    Variant::with_weight_type(stream.dtype, [&]<class Type>(Type) {
      constexpr int most = std::is_same_v<Type, Float32> ? 2 : 5;
      for_each_part<Variant::vectors, most>([&]<int kFirst, int kCount>() {
        using Part = cuda::Variant<void, kCount, Form::any, Variant::ragged>;
        const auto weights = fetch_weights<Part, Type>(row, stream, tile.from(kFirst)).unpack();
        values.fill([&](int j, int i) {
          if (j < kFirst || j >= kFirst + kCount) return values.at[j][i];
          const float result = function(values.at[j][i], weights.at[j % kCount][i]);
          return kCount < Variant::vectors ? pinned(result) : result;
        });
      });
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
    const int64_t stride = Variant::ragged    ? stream.column_stride
                           : Variant::uniform ? Variant::element_size
                                              : size_of(stream.dtype);
    const char* first = row_start<Variant>(extent, stream, tile.row) + tile.column * stride;
    FUSENORM_UNROLL
    for (int j = 0; j < Variant::vectors; ++j) {
      if (tile.holds(j)) prefetch_to_l2(first + j * tile.step * stride);
    }
  }
};

}  // namespace fusenorm::cuda
