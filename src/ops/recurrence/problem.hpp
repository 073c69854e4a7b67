// The checked call of the gated delta rule or of the scan, and what its workspace holds.
#pragma once

#include "core/sequences.hpp"

namespace fusenorm {

inline constexpr int chunk_tokens = 64;

// What a walk needs of each token of a chunk: the norms of q and k, times the decay since the
// chunk's start or until its end. q's has the scale too.
struct alignas(16) WalkFactors {
  float q_reads[chunk_tokens], k_reads[chunk_tokens], k_writes[chunk_tokens];
  float beta[chunk_tokens];
  float whole_decay;
};

struct ChunkFactors : WalkFactors {
  alignas(16) float decay[chunk_tokens];             // the running sum of g, as a power of 2
  float q_norm[chunk_tokens], k_norm[chunk_tokens];  // what normalises q and k, or 1
};

// A matrix over a chunk's tokens, without the blocks of 16 x 16 on one side of the diagonal.
struct alignas(16) Triangle {
  uint16_t at[10 * 16 * 16];
};

// The matrices of chunks.cuh. Only the delta rule has a T, and only a backward pass its rest.
struct ChunkMatrices {
  Triangle reads, transposed_t, rest_of_t;
};

// All that one head of a chunk needs which does not depend on the state.
struct ChunkSummary {
  ChunkMatrices matrices;
  ChunkFactors factors;
};

// What one direction of the chunked walk leaves for the gradients, for each slot and head. A rest
// is what rounding to 16 bits took away. The scan leaves only the states.
struct Trail {
  uint16_t *states = nullptr, *state_rests = nullptr;  // [Dv, Dk]
  uint16_t *values = nullptr, *rests = nullptr;        // [Dv, chunk_tokens]
};

struct Recurrence {
  static constexpr int most_width = 256;
  static constexpr int most_columns = 64;  // of the state, that a walk by tokens takes at once
  static constexpr float eps = 1e-6F;

  Extent extent;  // a row for each head of each sequence; the width tells the CPU a row's work
  Sequences sequences;
  int key_heads = 0, heads = 0, group = 0, key_width = 0, value_width = 0;
  float scale = 1;
  bool delta = false, normalize = false;
  bool chunked = false, backward = false;
  Array q, k, v, g, beta, state;
  Array y, final_state;
  Array dy, dfinal_state, dq, dk, dv, dg, dbeta, dstate;

  // The workspace in chunks,
  ChunkSummary* summaries = nullptr;
  Trail forward_trail, backward_trail;
  // and for a backward pass by tokens: see tokens.hpp.
  float *checkpoints = nullptr, *notes = nullptr;
  // In float16, the chunked path marks each key head of a sequence in which something overflowed.
  // The walk by tokens then does those again, in the same workspace.
  int* overflows = nullptr;

  [[nodiscard]] FUSENORM_INLINE int& overflow(int sequence, int key_head) const {
    return overflows[sequence * key_heads + key_head];
  }

  [[nodiscard]] FUSENORM_INLINE int64_t note_floats() const {
    return 2 * key_width + most_columns + 4;
  }
};

// The last step of a backward pass by tokens. It has a row for each key head of each token.
struct RecurrenceTotals {
  Extent extent;
  Recurrence call;
};

}  // namespace fusenorm
