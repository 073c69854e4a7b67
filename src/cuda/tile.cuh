// One thread's share of a row: its place, its values, and their packed form.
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

  [[nodiscard]] FUSENORM_DEVICE bool ends_within(int vector) const {
    return holds(vector) != holds(vector, vector_width - 1);
  }

  [[nodiscard]] FUSENORM_DEVICE Tile from(int vector) const {
    return {row, column + vector * step, step, remaining - vector * step, last_pass};
  }
};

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

// Calls function<first vector, count>() for each part of a tile. The last may be shorter.
template <int kVectors, int kMost, int kFirst = 0, class Function>
FUSENORM_DEVICE void for_each_part(Function function) {
  function.template operator()<kFirst, smaller(kMost, kVectors - kFirst)>();
  if constexpr (kFirst + kMost < kVectors) for_each_part<kVectors, kMost, kFirst + kMost>(function);
}

// Floats that move in one access.
struct alignas(16) Four {
  float at[4];
};

struct Plus {
  FUSENORM_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Times {
  FUSENORM_DEVICE float operator()(float a, float b) const { return a * b; }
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

  // Sets each value to function(vector, element).
  template <class Function>
  FUSENORM_DEVICE void fill(Function function) {
    FUSENORM_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i) at[j][i] = function(j, i);
    }
  }

  [[nodiscard]] FUSENORM_DEVICE Values unpack() const { return *this; }

  FUSENORM_DEVICE void scale(float factor) {
    update([&](float value) { return value * factor; });
  }

  FUSENORM_DEVICE void multiply(const Values& other) { update(Times{}, other); }

  FUSENORM_DEVICE void add(const Values& other) { update(Plus{}, other); }
};

// A vector in E2M1, for which Hopper has no instruction. A code rises by 4 over the magnitudes from
// 0 to 2, by 2 up to 4, and by 1 up to 6. Each share of that is exact, and its sum with the anchor
// rounds it to nearest even. A NaN here is a product's, so it has no sign and becomes 0.
FUSENORM_DEVICE uint32_t pack_e2m1(const float (&values)[vector_width]) {
  uint32_t word = 0, anchors = 0;
  FUSENORM_UNROLL
  for (int i = vector_width - 1; i >= 0; --i) {
    const auto share = [&](float start) {
      return saturating_multiply_add(Math::absolute(values[i]), 0.5F, -start / 2);
    };
    const float low = Math::multiply_add(share(0), 4, integer_anchor);
    const float code = Math::multiply_add(share(2), 2, low) + share(4);
    word = funnel_shift(reinterpret_bits<uint32_t>(values[i]), word, 31) * 8 +
           reinterpret_bits<uint32_t>(code);
    anchors = anchors * 16 + reinterpret_bits<uint32_t>(integer_anchor);
  }
  return word - anchors;
}

// A tile as it lies in memory. Keeping this apart from Values lets a kernel issue the loads of
// several streams before it waits for any.
template <class Type, int kVectors>
struct Packed {
  using Storage = typename Type::Storage;
  static constexpr int size = sizeof(Storage);
  using Code = std::conditional_t<size == 4, uint32_t, Storage>;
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

  static FUSENORM_DEVICE float widen(uint32_t code) {
    if constexpr (std::is_same_v<Type, Float32>) {
      return reinterpret_bits<float>(code);
    } else if constexpr (std::is_same_v<Type, BFloat16>) {
      return reinterpret_bits<float>(code << 16);
    } else if constexpr (std::is_same_v<Type, Float16>) {
      return widen_float16(static_cast<uint16_t>(code));
    } else if constexpr (std::is_same_v<Type, Int8>) {
      return decode_int8<float>(code);
    } else {
      return decode<Type, float>(code & 0xFF);
    }
  }

 private:
  static FUSENORM_DEVICE uint32_t narrow(const float* values) {
    if constexpr (per_word == 1) {
      return reinterpret_bits<uint32_t>(values[0]);
    } else if constexpr (per_word == 2) {
      return pack_pair(Type{}, values[0], values[1]);
    } else if constexpr (std::is_same_v<Type, Int8>) {
      return pack_int8(values);
    } else {
      return pack_pair(Type{}, values[0], values[1]) | pack_pair(Type{}, values[2], values[3])
                                                           << 16;
    }
  }
};

template <class Variant>
FUSENORM_DEVICE void round_to(DType dtype, Values<Variant::vectors>& values) {
  Variant::with_type(dtype, [&](auto type) {
    values = Packed<decltype(type), Variant::vectors>::from(values).unpack();
  });
}

}  // namespace fusenorm::cuda
