// What the kernels of the chunked path share.
//
// Take one head of a chunk of 64 tokens, which starts with the state S. Let G be the running sum of
// g, D[i, j] = exp(G[i] - G[j]) for j <= i, e = exp(G) and f = exp(G[63] - G). Q and K have the
// normalised rows, and Q the scale too. A vector before a matrix scales its rows. Then
//
//   P  = D * (Q K')                           what each token reads of the tokens up to it
//   T  = inverse(1 + beta below(D * (K K')))  how each token's write changes the later ones
//   U  = T beta (V - e K S)                   what the tokens write; for the scan, U = V
//   Y  = e Q S + P U
//   S' = e[63] S + (f K)' U
//
// Where keys repeat, the terms of P U cancel, and P's rounding errors would be left over. So the
// walks use R = P T, with E = beta (V - e K S), and P U = R E. For the scan, R = P and E = V.
//
// summaries.cu finds R, T and the vectors, for all chunks at once. walks.cu carries the state from
// chunk to chunk, and gradients.cu again takes all chunks at once. q and k are multiplied as they
// came, and their norms are applied to the products, so normalising them rounds nothing.
#pragma once

#include "ops/recurrence/fragments.cuh"
#include "ops/recurrence/plan.hpp"

namespace fusenorm::cuda {

// The gradients of g and beta can be small differences of the state's large terms. In bfloat16 the
// delta rule's backward pass therefore keeps the rests of the state and of its gradient.
template <class Type>
inline constexpr bool keeps_state_rests = std::is_same_v<Type, BFloat16>;

FUSENORM_DEVICE ByBlocks<> matrix_of(Triangle& triangle) { return {triangle.at}; }

// D[i, j], or 0 unless `wanted`.
FUSENORM_DEVICE float decay_between(const ChunkFactors& factors, int i, int j, bool wanted) {
  return Math::exp2(wanted ? factors.decay[i] - factors.decay[j] : -INFINITY);
}

// A chunk's tokens, in one head.
struct Chunk {
  Sequence sequence;
  int first;

  [[nodiscard]] FUSENORM_DEVICE int count() const {
    return smaller(sequence.length - first, +chunk_tokens);
  }
};

FUSENORM_DEVICE Chunk chunk_in(const Recurrence& call, int slot) {
  const Sequences::Place place = call.sequences.place_of(slot, chunk_tokens);
  return {place.sequence, place.first};
}

// `number` stands for the thread's results, and is not finite if one of them is not.
template <class Type>
FUSENORM_DEVICE void note_overflow(const Recurrence& call, const Sequence& sequence, int key_head,
                                   float number) {
  if constexpr (std::is_same_v<Type, Float16>) {
    if (!(fabsf(number) < INFINITY)) call.overflow(sequence.index, key_head) = 1;
  }
}

// Some columns of one head of a chunk, in shared memory.
template <int kColumns>
struct alignas(16) TokenTile {
  uint16_t data[8][8 * kColumns + 8];

  FUSENORM_DEVICE ByRows<kColumns> matrix() { return {data[0]}; }
  FUSENORM_DEVICE uint16_t* at(unsigned row) { return &data[row % 8][row / 8 * kColumns]; }

  // Each run of kThreads threads would copy all of it. A thread has the same numbers in `fetch` as
  // in `put`, so the one may follow the other without a barrier. Calls move(exists, there, here).
  template <int kThreads, class Move>
  FUSENORM_DEVICE void each_vector(const Array& array, const Chunk& chunk, int head, int column,
                                   Move move) {
    constexpr int across = kColumns / 8, down = kThreads / across;
    static_assert(down % 8 == 0);
    const int top = thread_x() % kThreads / across, offset = thread_x() % across * 8;
    char* there = chunk.sequence.row(array, chunk.first + top, head, column + offset);
    FUSENORM_UNROLL
    for (int step = 0; step < chunk_tokens / down; ++step, there += down * array.strides[1])
      move(step * down < chunk.count() - top, there, at(top) + step * down / 8 * kColumns + offset);
  }

  // The same, number by number.
  template <int kThreads, class Move>
  FUSENORM_DEVICE void each_number(const Array& array, const Chunk& chunk, int head, int column,
                                   Move move) {
    FUSENORM_ROLLED
    for (int i = 0; i < chunk_tokens * kColumns / kThreads; ++i) {
      const int index = (i / 8 * kThreads + thread_x() % kThreads) * 8 + i % 8;
      const int row = index / kColumns, offset = index % kColumns;
      char* there = chunk.sequence.row(array, chunk.first + row, head, column + offset);
      move(row < chunk.count(), reinterpret_cast<uint16_t*>(there), at(row) + offset);
    }
  }

  // Starts to copy it from the array's `column` on. Rows past the sequence's end are zeros, and so
  // is an absent array.
  template <int kThreads>
  FUSENORM_DEVICE void fetch(const Array& array, const Chunk& chunk, int head, int column) {
    if (array.in_vectors && array) {
      return each_vector<kThreads>(
          array, chunk, head, column,
          [](bool exists, const char* from, uint16_t* to) { start_copy(to, from, exists); });
    }
    each_number<kThreads>(array, chunk, head, column,
                          [&](bool exists, const uint16_t* from, uint16_t* to) {
                            *to = exists && array ? *from : 0;
                          });
  }

  template <int kThreads>
  FUSENORM_DEVICE void put(const Array& array, const Chunk& chunk, int head, int column) {
    struct alignas(16) Vector {
      uint32_t words[4];
    };
    if (array.in_vectors) {
      return each_vector<kThreads>(array, chunk, head, column,
                                   [](bool exists, char* to, uint16_t* from) {
                                     const Vector vector = *reinterpret_cast<Vector*>(from);
                                     if (exists) store_16_bytes(to, vector.words);
                                   });
    }
    each_number<kThreads>(array, chunk, head, column,
                          [](bool exists, uint16_t* to, const uint16_t* from) {
                            if (exists) *to = *from;
                          });
  }
};

// Starts to copy a whole object of the workspace to shared memory.
template <int kThreads, class Object>
FUSENORM_DEVICE void fetch_object(Object& to, const void* from) {
  constexpr int vectors = sizeof(Object) / 16;
  FUSENORM_UNROLL
  for (int step = 0; step < divide_up(vectors, kThreads); ++step) {
    const int i = thread_x() % kThreads + step * kThreads;
    if ((step + 1) * kThreads <= vectors || i < vectors)
      start_copy(reinterpret_cast<char*>(&to) + 16 * i, static_cast<const char*>(from) + 16 * i,
                 true);
  }
}

// Waits until a step's copies have arrived. Once the step before is over, fetch() starts the copies
// of the next step if there are two stages, and else those of this one.
template <class Fetch>
FUSENORM_DEVICE void start_step(int stage_count, Fetch fetch) {
  wait_for_copies();
  sync_block();
  fetch();
  if (stage_count == 2) return;
  wait_for_copies();
  sync_block();
}

// Launches a kernel whose shared memory ends with two stages, or with one on a card without room.
template <class Memory, class... More>
void launch_pipelined(void (*kernel)(Recurrence, int, More...), const LaunchShape& shape,
                      const Recurrence& call, const DeviceScope& device, More... more) {
  constexpr std::size_t least = sizeof(Memory) - sizeof(Memory::stages) / 2;
  static_assert(least <= 99 << 10, "some cards have no more");
  const int stages = sizeof(Memory) <= shared_memory_limit() ? 2 : 1;
  launch_with_shared(kernel, shape, stages == 2 ? sizeof(Memory) : least, device, call, stages,
                     more...);
}

// Calls function<Type, kKeys>() with the call's dtype and the width of its keys.
template <class Function>
void with_instance(const Recurrence& call, Function function) {
  const auto with_width = [&]<class Type>(Type) {
    if (call.key_width == 64) return function.template operator()<Type, 64>();
    function.template operator()<Type, 128>();
  };
  call.q.dtype == DType::bfloat16 ? with_width(BFloat16{}) : with_width(Float16{});
}

}  // namespace fusenorm::cuda
