// How a tile goes to memory.
#pragma once

#include "cuda/tile.cuh"

namespace fusenorm::cuda {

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

}  // namespace fusenorm::cuda
