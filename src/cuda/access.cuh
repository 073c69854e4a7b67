// Loads and stores of one tile, in whatever dtype each stream has.
#pragma once

#include "cuda/fetch.cuh"
#include "cuda/store.cuh"

namespace fusenorm::cuda {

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
        using Part = std::conditional_t<Variant::lean, Variant,  // which takes one part
                                        cuda::Variant<void, kCount, Form::any, Variant::ragged>>;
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
