// The two ways in which a warp attends to its share of the tokens, a tile of them at a time.
//
// Each keeps a running softmax for every head of its team: the largest logit so far, and the total
// of the weights and their sum of values, both relative to that logit.
#pragma once

#include "cuda/pieces.cuh"
#include "ops/decode_attention/logits.hpp"
#include "ops/decode_attention/plan.hpp"

namespace fusenorm::cuda::decode {

inline constexpr int team_heads = DecodeAttention::team_heads;

// The query heads that a block works for.
struct Team {
  int row, key_head, first_head, heads;
};

// A warp's tiles start `first`, `first + step`, ... tokens back from the new one.
struct Share {
  History history;
  int first, step;
};

// For results in 16 bits. Keys and values go from memory straight to the tensor cores.
template <class Type, class Stored, int kWidth, bool kBiased = false>
struct TensorWalk {
  static constexpr int width = kWidth, tile = 16, warps = most_warps(kWidth);
  static constexpr int runs = kWidth / 32;  // the four lanes of a row read 32 columns together
  // For the launch bounds, which so give a thread 128 registers where those are enough.
  static constexpr int bound = kWidth * Octet<Type, Stored>::size <= 256 ? 512 : 256;

  static FUSENORM_DEVICE DType dtype(const DecodeAttention&) { return dtype_of<Type>; }
  static FUSENORM_DEVICE DType cache_dtype(const DecodeAttention&) { return dtype_of<Stored>; }

  // The padding puts two heads that are read together into different banks.
  struct Queries {
    Octet<Type> at[team_heads][kWidth / 8 + 4];
  };

  // A lane has parts of two tokens: its row's, and the one 8 further back.
  struct Tile {
    Octet<Type, Stored> at[2][runs];

    FUSENORM_DEVICE void load(const DecodeAttention& problem, const char* newest, int back,
                              int length) {
      constexpr int size = Octet<Type, Stored>::size;
      const Lane lane;
      FUSENORM_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int token = back + 8 * half + lane.row;
        const char* start =
            newest - int64_t{token} * (problem.width * size) + lane.place * 8 * size;
        FUSENORM_UNROLL
        for (int run = 0; run < runs; ++run) {
          at[half][run].template load<Reuse::once>(
              start + run * 32 * size, token < length && run * 32 + lane.place * 8 < problem.width);
        }
      }
    }
  };

  static FUSENORM_DEVICE Octet<Type> octet_of(const Heads& q, const char* start) {
    Octet<Type> octet;
    if (q.dtype == dtype_of<Type> && q.column_stride == 2 &&
        reinterpret_bits<uint64_t>(start) % 16 == 0) {
      octet.template load<Reuse::often>(start, true);
      return octet;
    }
    uint32_t bits[8];
    FUSENORM_UNROLL
    for (int i = 0; i < 8; ++i) bits[i] = load_bits(start + i * q.column_stride, q.dtype);
    FUSENORM_UNROLL
    for (int i = 0; i < 4; ++i)
      octet.words[i] =
          pack_pair(Type{}, widened(bits[2 * i], q.dtype), widened(bits[2 * i + 1], q.dtype));
    return octet;
  }

  // Each thread brings one octet, or two if the heads are wide. The rest of the matrix is zero.
  static FUSENORM_DEVICE void stage(const DecodeAttention& problem, const Team& team,
                                    Queries& queries) {
    FUSENORM_ROLLED
    for (unsigned item = thread_x(); item < team_heads * kWidth / 8; item += threads_x()) {
      const int head = item / (kWidth / 8), column = item % (kWidth / 8) * 8;
      Octet<Type> octet{};
      if (head < team.heads && column < problem.width)
        octet = octet_of(problem.q, problem.q.at(team.row, team.first_head + head, column));
      queries.at[head][column / 8] = octet;
    }
  }

  // A lane gets the logits of its row's head with tokens 2 * place and the next, in each half.
  static FUSENORM_DEVICE void multiply(const DecodeAttention& problem, const Queries& queries,
                                       const Tile& keys, int left, float (&logits)[4]) {
    const Lane lane;
    float products[2][4] = {};
    FUSENORM_UNROLL
    for (int run = 0; run < runs; ++run) {
      const Octet<Type> query = queries.at[lane.row][4 * run + lane.place];
      FUSENORM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int half = i % 2, pair = i / 2 * 2;
        const auto& key = keys.at[half][run];
        multiply_matrices(Type{}, {query.pair(pair), 0, query.pair(pair + 1), 0},
                          {key.pair(pair), key.pair(pair + 1)}, products[half]);
      }
    }
    FUSENORM_UNROLL
    for (int i = 0; i < 4; ++i) logits[i] = products[i / 2][i % 2];
    Logits<Math>::from_products(problem, logits);
    FUSENORM_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i / 2 * 8 + 2 * lane.place + i % 2 >= left) logits[i] = -INFINITY;
    }
  }

  // The sums are transposed, with a column for each head, which halves their registers. The weights
  // are then the second factor, and each lane already has those that the tensor cores want of it.
  static FUSENORM_DEVICE void add(const Tile& values, const float (&weights)[4], float fading,
                                  float (&sums)[2 * runs][4]) {
    const Lane lane;
    const float fadings[2] = {shuffle_from(fading, 8 * lane.place, warp_lanes),
                              shuffle_from(fading, 8 * lane.place + 4, warp_lanes)};
    const uint32_t rounded[2] = {pack_pair(Type{}, weights[0], weights[1]),
                                 pack_pair(Type{}, weights[2], weights[3])};
    FUSENORM_UNROLL
    for (int j = 0; j < 2 * runs; ++j) {
      uint32_t pieces[4];
      FUSENORM_UNROLL
      for (int i = 0; i < 4; ++i) {
        sums[j][i] *= fadings[i % 2];
        pieces[i] = transposed(values.at[i / 2][j / 2].pair(j % 2 * 2 + i % 2));
      }
      multiply_matrices(Type{}, pieces, rounded, sums[j]);
    }
  }

  static FUSENORM_DEVICE void attend(const DecodeAttention& problem, const Team& team,
                                     const Share& share, const Queries& queries,
                                     Quad (*partials)[partial_quads(kWidth)]) {
    const Lane lane;
    const History& history = share.history;
    float top = DecodeAttention::no_top, total = 0, sums[2 * runs][4] = {};
    for (int back = share.first; back < history.length; back += share.step) {
      Tile keys, values;
      keys.load(problem, history.key, back, history.length);
      values.load(problem, history.value, back, history.length);
      float weights[4];
      multiply(problem, queries, keys, history.length - back, weights);
      if constexpr (kBiased) {
        const int head = team.first_head + smaller<int>(lane.row, team.heads - 1);
        FUSENORM_UNROLL
        for (int i = 0; i < 4; ++i)
          weights[i] += problem.bias_at(head, back + i / 2 * 8 + 2 * lane.place + i % 2);
      }
      const float before = top;
      top = fmaxf(top, fmaxf(fmaxf(weights[0], weights[1]), fmaxf(weights[2], weights[3])));
      top = fmaxf(top, shuffle_xor(top, 1));
      top = fmaxf(top, shuffle_xor(top, 2));
      const float fading = Math::exp2(before - top);
      FUSENORM_UNROLL
      for (float& weight : weights) weight = Math::exp2(weight - top);
      total = fmaf(total, fading, (weights[0] + weights[1]) + (weights[2] + weights[3]));
      add(values, weights, fading, sums);
    }
    total += shuffle_xor(total, 1);
    total += shuffle_xor(total, 2);
    if (lane.place == 0) partials[lane.row][problem.width / 4] = {{top, total}};
    FUSENORM_UNROLL
    for (int j = 0; j < 2 * runs; ++j) {
      // Row r of a transposed piece came from the lanes of place r / 2.
      const int quad = j / 2 * 8 + lane.row / 2 * 2 + j % 2;
      FUSENORM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int head = 2 * lane.place + i % 2;
        if (head < team.heads && 4 * quad < problem.width)
          partials[head][quad].at[i / 2 * 2 + lane.row % 2] = sums[j][i];
      }
    }
  }
};

// For every other call, all in float32. Lane l has the columns l, l + 32, and so on.
struct PlainWalk {
  static constexpr int width = DecodeAttention::most_width, tile = 4, warps = most_warps(0);
  static constexpr int columns = width / warp_lanes;
  static constexpr int bound = 256;

  static FUSENORM_DEVICE DType dtype(const DecodeAttention& problem) { return problem.out.dtype; }
  static FUSENORM_DEVICE DType cache_dtype(const DecodeAttention& problem) {
    return problem.cache_dtype;
  }

  struct Queries {};  // they are in registers
  static FUSENORM_DEVICE void stage(const DecodeAttention&, const Team&, Queries&) {}

  // The first `count` heads of `from`, and then zeros.
  template <int kRows>
  static FUSENORM_DEVICE void load(const Heads& from, int count, int row_width,
                                   float (&rows)[kRows][columns]) {
    const Lane lane;
    uint32_t bits[kRows * columns];
    FUSENORM_UNROLL
    for (int i = 0; i < kRows * columns; ++i) {
      const int row = i / columns, column = i % columns * warp_lanes + lane.index;
      const bool exists = row < count && column < row_width;
      bits[i] = exists ? load_bits(from.at(0, row, column), from.dtype) : 0;
    }
    FUSENORM_UNROLL
    for (int i = 0; i < kRows * columns; ++i)
      rows[i / columns][i % columns] = widened(bits[i], from.dtype);
  }

  static FUSENORM_DEVICE float dot(const float (&a)[columns], const float (&b)[columns]) {
    float sum = 0;
    FUSENORM_UNROLL
    for (int i = 0; i < columns; ++i) sum = fmaf(a[i], b[i], sum);
    FUSENORM_UNROLL
    for (int mask = 1; mask < warp_lanes; mask *= 2) sum += shuffle_xor(sum, mask);
    return sum;
  }

  // The heads take turns with a tile, and keep their softmax in `partials` in between.
  static FUSENORM_DEVICE void attend(const DecodeAttention& problem, const Team& team,
                                     const Share& share, const Queries& /*queries*/,
                                     Quad (*partials)[partial_quads(width)]) {
    const Lane lane;
    const History& history = share.history;
    const auto sum_at = [&](int head, int i) -> float& {
      return partials[head][i * 8 + lane.index / 4].at[lane.index % 4];
    };
    for (int head = 0; head < team.heads; ++head) {
      for (int i = 0; i < columns; ++i) sum_at(head, i) = 0;
    }
    float own_top = DecodeAttention::no_top, own_total = 0;  // lane h has those of head h
    for (int back = share.first; back < history.length; back += share.step) {
      const int left = history.length - back;
      const auto tokens = [&](const char* newest) {
        const int64_t slot = problem.slot_bytes();
        return Heads{newest - back * slot, 0, -slot, size_of(problem.cache_dtype),
                     problem.cache_dtype};
      };
      float keys[tile][columns], values[tile][columns];
      load(tokens(history.key), left, problem.width, keys);
      load(tokens(history.value), left, problem.width, values);
      for (int head = 0; head < team.heads; ++head) {
        Heads q = problem.q;
        q.data = q.at(team.row, team.first_head + head, 0);
        float query[1][columns], weights[tile];
        load(q, 1, problem.width, query);
        const float before = shuffle_from(own_top, head, warp_lanes);
        float top = before, added = 0;
        FUSENORM_UNROLL
        for (int token = 0; token < tile; ++token) weights[token] = dot(query[0], keys[token]);
        Logits<Math>::from_products(problem, weights);
        if (problem.bias != nullptr) {
          FUSENORM_UNROLL
          for (int token = 0; token < tile; ++token)
            weights[token] += problem.bias_at(team.first_head + head, back + token);
        }
        FUSENORM_UNROLL
        for (int token = 0; token < tile; ++token) {
          if (token >= left) weights[token] = -INFINITY;
          top = fmaxf(top, weights[token]);
        }
        const float fading = Math::exp2(before - top);
        FUSENORM_UNROLL
        for (float& weight : weights) added += weight = Math::exp2(weight - top);
        if (lane.index == head) {
          own_top = top;
          own_total = fmaf(own_total, fading, added);
        }
        FUSENORM_UNROLL
        for (int i = 0; i < columns; ++i) {
          float sum = sum_at(head, i) * fading;
          FUSENORM_UNROLL
          for (int token = 0; token < tile; ++token)
            sum = fmaf(weights[token], values[token][i], sum);
          sum_at(head, i) = sum;
        }
      }
    }
    // This quad may be one that other lanes have just used for columns past the width.
    sync_block();
    if (lane.index < team.heads) partials[lane.index][problem.width / 4] = {{own_top, own_total}};
  }
};

}  // namespace fusenorm::cuda::decode
