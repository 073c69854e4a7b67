// The summary of each head of each chunk: R, T and the vectors of chunks.cuh.
#include "ops/recurrence/chunks.cuh"

namespace fusenorm::cuda {
namespace {

constexpr int threads = 2 * chunk_tokens;

// A triangular system for each of 64 threads. Above the diagonal, row j has what unknown j takes
// from the later ones. Below it and on it, column j may have thread j's right side. The padding
// spreads a warp's stores.
struct alignas(16) System {
  float at[chunk_tokens][chunk_tokens + 4];
};

template <int kKeys>
struct Memory {
  union {
    TokenTile<kKeys> q;
    System systems[2];  // for the columns of T; and for the rows of R, with the tokens in reverse
  };
  TokenTile<kKeys> k;
  ChunkFactors factors;
  float g[chunk_tokens];
};

// As a power of 2. A decay below the floor is 0 in float32 anyway. Without the floor, one huge
// decay would take the digits of all later sums, and -inf would make their differences NaN.
FUSENORM_DEVICE float floored_power(float g) { return Math::at_least(g * 1.44269504F, -150.0F); }

template <class Type, int kKeys>
FUSENORM_DEVICE float norm_of(const uint16_t* row) {
  struct alignas(16) Vector : Packet<Type, 8> {};
  float squares[2] = {};
  FUSENORM_UNROLL
  for (int at = 0; at < kKeys; at += 8) {
    const Vector vector = *reinterpret_cast<const Vector*>(row + at);
    FUSENORM_UNROLL
    for (int i = 0; i < 8; ++i) squares[i % 2] = fmaf(vector.at(i), vector.at(i), squares[i % 2]);
  }
  return 1.0F / sqrtf(squares[0] + squares[1] + Recurrence::eps);
}

// The first 64 threads each take a token's q, and the others its k.
template <class Type, int kKeys>
FUSENORM_DEVICE void find_factors(const Recurrence& call, Memory<kKeys>& memory) {
  const int token = thread_x() % chunk_tokens;
  const bool of_q = thread_x() < chunk_tokens;
  float own = 0, whole = 0;
  FUSENORM_UNROLL
  for (int i = 0; i < chunk_tokens; ++i) {
    whole += memory.g[i];
    if (i == token) own = whole;
  }
  const float norm =
      call.normalize ? norm_of<Type, kKeys>((of_q ? memory.q : memory.k).at(token)) : 1.0F;
  ChunkFactors& factors = memory.factors;
  if (of_q) {
    factors.decay[token] = own;
    factors.q_norm[token] = norm;
    factors.q_reads[token] = call.scale * norm * Math::exp2(own);
  } else {
    factors.k_norm[token] = norm;
    factors.k_reads[token] = norm * Math::exp2(own);
    factors.k_writes[token] = norm * Math::exp2(whole - own);
    if (token == 0) factors.whole_decay = Math::exp2(whole);
  }
}

using Unknowns = float[chunk_tokens];

// Steps kFirst to kFirst + 31 of the substitution. An unknown that is rounded before the later ones
// use it has its error corrected by them. Errors of a later rounding would add up over the chunk.
template <class Type, int kFirst>
FUSENORM_DEVICE void substitute(const System& system, Unknowns& x, bool rounding) {
  FUSENORM_UNROLL
  for (int j = kFirst; j < kFirst + warp_lanes; ++j) {
    if (rounding) x[j] = half_of<Type>(pack_pair(Type{}, x[j], x[j]), 1);
    FUSENORM_UNROLL
    for (int i = 0; i < chunk_tokens; ++i) {
      if (i > j) x[i] = fmaf(-system.at[j][i], x[j], x[i]);
    }
  }
}

// Writes a thread's row of a triangle, and leaves in x what the rounding took away.
template <class Type, bool kReversed>
FUSENORM_DEVICE void store_row(Unknowns& x, int own, Triangle& triangle) {
  const auto token = [](int i) { return kReversed ? chunk_tokens - 1 - i : i; };
  FUSENORM_UNROLL
  for (int left = 0; left < chunk_tokens; left += 8) {
    Packet<Type, 8> row;
    FUSENORM_UNROLL
    for (int n = 0; n < 8; n += 2) row.set_pair(n, x[token(left + n)], x[token(left + n + 1)]);
    FUSENORM_UNROLL
    for (int n = 0; n < 8; ++n) x[token(left + n)] -= row.at(n);
    uint16_t* piece = matrix_of(triangle).from(token(own) / 8 * 8, left).data;
    if (token(left) / 16 >= own / 16) row.store(reinterpret_cast<char*>(piece), token(own) % 8);
  }
}

// The first 64 threads each find a column of T, and the others a row of R. The gradients of g and
// beta need more of T's digits than 16 bits hold, so a backward pass keeps its rest instead.
template <class Type, int kKeys>
FUSENORM_DEVICE void solve(const Memory<kKeys>& memory, ChunkMatrices& matrices, bool backward) {
  const int own = thread_x() % chunk_tokens;
  const bool of_t = thread_x() < chunk_tokens;
  const System& system = memory.systems[thread_x() / chunk_tokens];
  Unknowns x;
  FUSENORM_UNROLL
  for (int i = 0; i < chunk_tokens; ++i) {
    x[i] = i == own ? 1.0F : 0.0F;
  }
  if (!of_t) {
    FUSENORM_UNROLL
    for (int i = 0; i < chunk_tokens; ++i) x[i] = select(i >= own, system.at[i][own], 0.0F);
  }
  const bool rounding = !of_t || !backward;
  if (own < warp_lanes) substitute<Type, 0>(system, x, rounding);
  substitute<Type, warp_lanes>(system, x, rounding);
  if (!of_t) return store_row<Type, true>(x, own, matrices.reads);
  store_row<Type, false>(x, own, matrices.transposed_t);
  if (backward) store_row<Type, false>(x, own, matrices.rest_of_t);
}

// The bound leaves registers for four blocks on a multiprocessor.
template <class Type, int kKeys>
FUSENORM_KERNEL(4 * threads)
void summary_kernel(FUSENORM_PARAMETER Recurrence call) {
  auto& memory = large_shared<Memory<kKeys>>();
  const int head = block_x() % call.heads;
  wait_for_previous_kernel();
  const Chunk chunk = chunk_in(call, block_x() / call.heads);
  if (call.overflows != nullptr && chunk.first == 0)
    call.overflow(chunk.sequence.index, head / call.group) = 0;
  if (chunk.count() <= 0) return;
  memory.q.template fetch<threads>(call.q, chunk, head / call.group, 0);
  memory.k.template fetch<threads>(call.k, chunk, head / call.group, 0);
  const int token = thread_x() % chunk_tokens;
  const Array& gates = thread_x() < chunk_tokens ? call.g : call.beta;
  const float gate = gates && token < chunk.count()
                         ? gates.read(chunk.sequence.row(gates, chunk.first + token, head))
                         : 0.0F;
  if (thread_x() < chunk_tokens) {
    memory.g[token] = floored_power(gate);
  } else {
    memory.factors.beta[token] = gate;
  }
  wait_for_copies();
  sync_block();
  find_factors<Type>(call, memory);
  // Each warp takes 16 rows, block by block up to the diagonal.
  const int top = 16 * warp_index();
  const auto q = Operand<Type, kKeys>::load(memory.q.matrix().from(top, 0));
  const auto k = Operand<Type, kKeys>::load(memory.k.matrix().from(top, 0));
  sync_block();

  ChunkSummary& summary = call.summaries[block_x()];
  const ChunkFactors& factors = memory.factors;
  for (int i = thread_x(); i < static_cast<int>(sizeof factors / sizeof(float)); i += threads)
    reinterpret_cast<float*>(&summary.factors)[i] = reinterpret_cast<const float*>(&factors)[i];

  FUSENORM_ROLLED
  for (int left = 0; left <= top; left += 16) {
    Sums<Type, 16> reads, overlaps;
    reads.add_product(q, memory.k.matrix().from(left, 0));
    if (call.delta) overlaps.add_product(k, memory.k.matrix().from(left, 0));
    reads.each([&](float& read, int n, int m) {
      const int i = top + RowPair::row(m / 2), j = left + reads.column(n, m);
      const float factor = decay_between(factors, i, j, j <= i) * factors.k_norm[j];
      read = j <= i ? read * factor * (call.scale * factors.q_norm[i]) : 0.0F;
      if (!call.delta || j > i) return;
      constexpr int last = chunk_tokens - 1;
      auto& [of_t, of_r] = memory.systems;
      of_r.at[last - j][last - i] = read;
      const float overlap = overlaps.at[n][m] * factor * (factors.beta[i] * factors.k_norm[i]);
      if (j < i) of_t.at[j][i] = of_r.at[last - i][last - j] = overlap;
    });
    if (!call.delta) reads.rounded().store(matrix_of(summary.matrices.reads).from(top, left));
  }
  if (!call.delta) return;
  sync_block();
  solve<Type>(memory, summary.matrices, call.backward);
}

}  // namespace

void launch_summaries(const Recurrence& call, const DeviceScope& device) {
  const auto blocks = static_cast<unsigned>(call.sequences.slots(chunk_tokens) * call.heads);
  with_instance(call, [&]<class Type, int kKeys>() {
    launch_with_shared(summary_kernel<Type, kKeys>, {.grid_x = blocks, .block_x = threads},
                       sizeof(Memory<kKeys>), device, call);
  });
}

}  // namespace fusenorm::cuda
