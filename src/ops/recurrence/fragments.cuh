// Matrices of 16 rows that a warp holds in registers, and their products with matrices in shared
// memory. matrix.cuh says which lane holds what.
#pragma once

#include "cuda/packet.cuh"
#include "cuda/plan.hpp"
#include "cuda/staging.cuh"

namespace fusenorm::cuda {

FUSENORM_DEVICE int lane_index() { return static_cast<int>(thread_x() % warp_lanes); }
FUSENORM_DEVICE int warp_index() { return static_cast<int>(thread_x() / warp_lanes); }

// The same, but the compiler knows that all lanes agree, and so branches on it without ceremony.
FUSENORM_DEVICE int uniform_warp_index() {
  return reinterpret_bits<int>(shuffle_from(reinterpret_bits<float>(warp_index()), 0, warp_lanes));
}

// Over each aligned run of that many lanes. Four lanes hold one row of a fragment.
template <int kLanes>
FUSENORM_DEVICE float sum_of_lanes(float value) {
  FUSENORM_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

template <class Type>
FUSENORM_DEVICE float half_of(uint32_t pair, int which) {
  return Packet<Type, 2>{{pair}}.at(which);
}

// 16-bit numbers in memory. The steps are those to the next row, and to the next piece downward and
// to the right. Rows and columns that are passed to `from` are multiples of 8.
template <int kRow, int kDown, int kRight, bool kTransposed = false>
struct Matrix {
  uint16_t* data;

  [[nodiscard]] FUSENORM_DEVICE auto transposed() const {
    return Matrix<kRow, kRight, kDown, !kTransposed>{data};
  }

  [[nodiscard]] FUSENORM_DEVICE Matrix from(int row, int column) const {
    return {data + row / 8 * kDown + column / 8 * kRight};
  }

  // The first 16 x 16, whose second piece is the one below the first, or else the one beside it.
  template <bool kDownFirst>
  FUSENORM_DEVICE void load(uint32_t (&pieces)[4]) const {
    const int second = lane_index() / 8 % 2, third = lane_index() / 16;
    const int piece =
        kDownFirst ? second * kDown + third * kRight : second * kRight + third * kDown;
    load_pieces<kTransposed>(data + piece + lane_index() % 8 * kRow, pieces);
  }

  // This lane's two numbers of the first piece, as that lies in memory.
  [[nodiscard]] FUSENORM_DEVICE uint32_t& pair() const {
    return *reinterpret_cast<uint32_t*>(data + lane_index() / 4 * kRow + lane_index() % 4 * 2);
  }

  FUSENORM_DEVICE void store(uint32_t piece) const {
    pair() = kTransposed ? cuda::transposed(piece) : piece;
  }
};

// 64 whole rows, in the order 0, 8, 16 ... 1, 9, 17 ... One padding for each eight then puts the
// rows of a piece into different banks.
template <int kColumns>
using ByRows = Matrix<8 * kColumns + 8, kColumns, 8>;

// Piece after piece, so that a warp writes whole lines of memory straight from its registers.
template <int kColumns>
using ByPieces = Matrix<8, 8 * kColumns, 64>;

// The blocks of 16 x 16 on the diagonal and on one side of it, each piece after piece.
template <class Block = ByPieces<16>>
struct ByBlocks {
  uint16_t* data;

  [[nodiscard]] FUSENORM_DEVICE auto transposed() const {
    return ByBlocks<decltype(Block{}.transposed())>{data};
  }

  // Up to the end of that block.
  [[nodiscard]] FUSENORM_DEVICE Block from(int row, int column) const {
    const int far = larger(row, column) / 16, near = smaller(row, column) / 16;
    return Block{data + (far * (far + 1) / 2 + near) * 16 * 16}.from(row % 16, column % 16);
  }
};

// The left factor of a product.
template <class Type, int kColumns>
struct Operand {
  uint32_t at[kColumns / 16][4];

  template <class Source>
  static FUSENORM_DEVICE Operand load(Source source) {
    Operand operand;
    FUSENORM_UNROLL
    for (int j = 0; j < kColumns / 16; ++j)
      source.from(0, 16 * j).template load<true>(operand.at[j]);
    return operand;
  }

  template <class Target>
  FUSENORM_DEVICE void store(Target target) const {
    FUSENORM_UNROLL
    for (int j = 0; j < kColumns / 4; ++j)
      target.from(j % 2 * 8, j / 2 * 8).store(at[j / 4][j % 4]);
  }

  // Number i of those that `Sums` has in at[j].
  [[nodiscard]] FUSENORM_DEVICE float number(int j, int i) const {
    return half_of<Type>(at[j / 2][j % 2 * 2 + i / 2], i % 2);
  }
};

// Which blocks of 16 x 16 in a right factor are not zero.
struct Full {
  FUSENORM_DEVICE bool operator()(int /*row*/, int /*column*/) const { return true; }
};
struct Lower {
  FUSENORM_DEVICE bool operator()(int row, int column) const { return column <= row; }
};
struct Upper {
  FUSENORM_DEVICE bool operator()(int row, int column) const { return column >= row; }
};

// A left factor with twice the digits, for sums whose terms may cancel.
template <class Type, int kColumns>
struct Precise {
  Operand<Type, kColumns> high, low;

  template <class Source>
  static FUSENORM_DEVICE Precise load(Source high, Source low) {
    return {Operand<Type, kColumns>::load(high), Operand<Type, kColumns>::load(low)};
  }
};

// One number for each of the two rows in which a lane has numbers.
struct RowPair {
  float at[2];

  static FUSENORM_DEVICE int row(int which) { return lane_index() / 4 + 8 * which; }
  static FUSENORM_DEVICE RowPair of(const float* rows) { return {{rows[row(0)], rows[row(1)]}}; }
};

template <class Type, int kColumns>
struct Sums {
  float at[kColumns / 8][4] = {};

  static FUSENORM_DEVICE int column(int j, int i) { return 8 * j + lane_index() % 4 * 2 + i % 2; }

  // Calls step(value, j, i) for each at[j][i].
  template <class Step>
  FUSENORM_DEVICE void each(Step step) {
    FUSENORM_UNROLL
    for (int n = 0; n < kColumns / 2; ++n) step(at[n / 4][n % 4], n / 4, n % 4);
  }

  static FUSENORM_DEVICE Sums of(const Operand<Type, kColumns>& operand) {
    Sums sums;
    sums.each([&](float& value, int j, int i) { value = operand.number(j, i); });
    return sums;
  }

  FUSENORM_DEVICE Sums& scale_columns(const float* factors) {
    each([&](float& value, int j, int i) { value *= factors[column(j, i)]; });
    return *this;
  }

  FUSENORM_DEVICE void scale_rows(RowPair factors) {
    each([&](float& value, int, int i) { value *= factors.at[i / 2]; });
  }

  // This lane's part of each row's dot product.
  FUSENORM_DEVICE RowPair dot(const Operand<Type, kColumns>& other) {
    RowPair dots{};
    each([&](float value, int j, int i) {
      dots.at[i / 2] = fmaf(value, other.number(j, i), dots.at[i / 2]);
    });
    return dots;
  }

  [[nodiscard]] FUSENORM_DEVICE Operand<Type, kColumns> rounded() const {
    Operand<Type, kColumns> operand;
    FUSENORM_UNROLL
    for (int n = 0; n < kColumns / 4; ++n)
      operand.at[n / 4][n % 4] = pack_pair(Type{}, at[n / 2][n % 2 * 2], at[n / 2][n % 2 * 2 + 1]);
    return operand;
  }

  // What the rounding to `high` took away.
  [[nodiscard]] FUSENORM_DEVICE Operand<Type, kColumns> rest(
      const Operand<Type, kColumns>& high) const {
    Sums taken = *this;
    taken.each([&](float& value, int j, int i) { value -= high.number(j, i); });
    return taken.rounded();
  }

  [[nodiscard]] FUSENORM_DEVICE Precise<Type, kColumns> precise() const {
    const Operand<Type, kColumns> high = rounded();
    return {high, rest(high)};
  }

  // Adds left @ right.T, for a `right` that has a row for each of our columns.
  template <int kInner, class Right, class Shape = Full>
  FUSENORM_DEVICE void add_product(const Operand<Type, kInner>& left, Right right, Shape has = {}) {
    add_products<kInner>(right, has, left);
  }

  template <int kInner, class Right, class Shape = Full>
  FUSENORM_DEVICE void add_product(const Precise<Type, kInner>& left, Right right, Shape has = {}) {
    add_products<kInner>(right, has, left.high, left.low);
  }

 private:
  // A column of blocks is loaded before any is used, and no product waits for the one before it.
  template <int kInner, class Right, class Shape, class... Lefts>
  FUSENORM_DEVICE void add_products(Right right, Shape has, const Lefts&... lefts) {
    FUSENORM_UNROLL
    for (int k = 0; k < kInner / 16; ++k) {
      uint32_t blocks[kColumns / 16][4] = {};
      FUSENORM_UNROLL
      for (int n = 0; n < kColumns / 16; ++n) {
        if (has(n, k)) right.from(16 * n, 16 * k).template load<false>(blocks[n]);
      }
      const auto multiply = [&](const uint32_t (&left)[4]) {
        FUSENORM_UNROLL
        for (int n = 0; n < kColumns / 16; ++n) {
          if (!has(n, k)) continue;
          multiply_matrices(Type{}, left, {blocks[n][0], blocks[n][1]}, at[2 * n]);
          multiply_matrices(Type{}, left, {blocks[n][2], blocks[n][3]}, at[2 * n + 1]);
        }
      };
      (multiply(lefts.at[k]), ...);
    }
  }
};

// As the left factor of a product.
template <bool kPrecise, class Type, int kColumns>
FUSENORM_DEVICE auto factor_of(const Sums<Type, kColumns>& sums) {
  if constexpr (kPrecise) {
    return sums.precise();
  } else {
    return sums.rounded();
  }
}

}  // namespace fusenorm::cuda
