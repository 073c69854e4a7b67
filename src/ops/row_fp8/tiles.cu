// FP8 transposed, with a scale for each column that is known already.
//
// A gated activation's backward pass is such a cast too. It also finds all the scales of its two
// gradients, so that one read of each gives both its copies.
#include "core/activations.hpp"
#include "ops/row_fp8/pieces.cuh"

namespace fusenorm::cuda {
namespace row_fp8 {
namespace {

// Those of a packet's columns.
template <class Type>
struct Multipliers {
  uint32_t scales[elements<Type>] = {};

  FUSENORM_DEVICE Multipliers(const float* first, bool exists) {
    FUSENORM_UNROLL
    for (int i = 0; i < elements<Type>; i += 4)
      load_16_bytes<Reuse::often>(reinterpret_cast<const char*>(first + i), exists, scales + i);
  }

  [[nodiscard]] FUSENORM_DEVICE float at(int i) const {
    return multiplier_of(reinterpret_bits<float>(scales[i]));
  }
};

// A thread transposes by renaming its registers. A warp is 8 threads down by 4 across, so its loads
// come in runs of 64 bytes, and each of its stores fills four whole lines.
template <class Type>
FUSENORM_KERNEL(4 * tile_threads)  // which caps the registers so that four blocks fit
void column_cast_kernel(FUSENORM_PARAMETER ColumnCast problem) {
  const unsigned lane = thread_x() % warp_lanes, warp = thread_x() / warp_lanes;
  const int64_t top = int64_t{block_yz()} * tile_rows + int64_t{lane / 4} * product_multiple;
  const int64_t left = (int64_t{block_x()} * tile_packets + warp * 4 + lane % 4) * elements<Type>;
  wait_for_previous_kernel();
  if (top >= problem.extent.rows || left >= problem.extent.width) return;

  Piece<Type> rows[product_multiple];
  const char* source = problem.x.data + top * problem.x.row_stride + left * Piece<Type>::size;
  FUSENORM_UNROLL
  for (int r = 0; r < product_multiple; ++r, source += problem.x.row_stride)
    load_16_bytes<Reuse::once>(source, top + r < problem.rows, rows[r].words);
  const Multipliers<Type> multipliers(problem.scales + left, true);

  char* target = problem.data.data + left * problem.data.row_stride + top;
  FUSENORM_UNROLL
  for (int i = 0; i < elements<Type>; ++i, target += problem.data.row_stride) {
    const float multiplier = multipliers.at(i);
    uint32_t words[4];
    FUSENORM_UNROLL
    for (int k = 0; k < 4; ++k)
      words[k] = four_codes(4 * k, [&](int r) { return rows[r].at(i) * multiplier; });
    store_16_bytes(target, words);
  }
}

// By an element's place in its packet, the packet, and a run of four rows. The last index is
// exclusive-ored with the packet, so that neither writers nor readers meet in a bank.
template <class Type>
struct TileCodes {
  uint32_t at[elements<Type>][warp_lanes][tile_rows / 4];
};

// A thread's part of a wide tile: one packet of 16 rows. A warp moves 512 bytes of a row at once,
// and so the transposed codes go through shared memory.
template <class Type>
struct Strip {
  const ColumnCast& problem;
  const int lane = static_cast<int>(thread_x() % warp_lanes);
  const int warp = static_cast<int>(thread_x() / warp_lanes);
  const int top = static_cast<int>(block_yz()) * tile_rows + warp * product_multiple;
  const int packet = static_cast<int>(block_x()) * warp_lanes + lane;
  const bool in_width = packet * elements<Type> < static_cast<int>(problem.extent.width);
  const bool in_height = top < static_cast<int>(problem.extent.rows);  // with the padding

  explicit FUSENORM_DEVICE Strip(const ColumnCast& cast) : problem(cast) {}

  [[nodiscard]] FUSENORM_DEVICE Multipliers<Type> load_multipliers() const {
    return {problem.scales + packet * elements<Type>, in_width};
  }

  [[nodiscard]] FUSENORM_DEVICE bool has(int row) const {
    return in_width && row < static_cast<int>(problem.rows);
  }

  [[nodiscard]] FUSENORM_DEVICE char* address(const Stream& stream, int row) const {
    return stream.data + row * stream.row_stride + static_cast<unsigned>(packet * packet_bytes);
  }

  template <int kRows>
  FUSENORM_DEVICE void load(const Stream& stream, int first, Piece<Type> (&rows)[kRows]) const {
    const char* source = opaque(address(stream, first));
    FUSENORM_UNROLL
    for (int r = 0; r < kRows; ++r, source = opaque(source + stream.row_stride))
      load_16_bytes<Reuse::once>(source, has(first + r), rows[r].words);
  }

  FUSENORM_DEVICE void store(const Stream& stream, int first, const Piece<Type> (&rows)[4]) const {
    char* target = opaque(address(stream, first));
    FUSENORM_UNROLL
    for (int r = 0; r < 4; ++r, target = opaque(target + stream.row_stride)) {
      if (has(first + r)) store_16_bytes(target, rows[r].words);
    }
  }

  // Takes four of the strip's rows, from row 4 * quarter on.
  FUSENORM_DEVICE void transpose(int quarter, const Piece<Type>* rows,
                                 const Multipliers<Type>& multipliers) const {
    FUSENORM_UNROLL
    for (int i = 0; i < elements<Type>; ++i) {
      const float multiplier = multipliers.at(i);
      shared<TileCodes<Type>>().at[i][lane][(4 * warp + quarter) ^ lane] =
          four_codes(0, [&](int r) { return rows[r].at(i) * multiplier; });
    }
  }

  // After a barrier. Eight lanes store one column's line.
  FUSENORM_DEVICE void store_transposed() const {
    const int own = 4 * warp + lane / wide_tile_warps, part = lane % wide_tile_warps;
    const int row = static_cast<int>(block_yz()) * tile_rows + part * product_multiple;
    const int left = (static_cast<int>(block_x()) * warp_lanes + own) * elements<Type>;
    if (row >= problem.extent.rows || left >= problem.extent.width) return;
    char* target = problem.data.data + left * problem.data.row_stride + row;
    FUSENORM_UNROLL
    for (int i = 0; i < elements<Type>; ++i, target += problem.data.row_stride) {
      uint32_t words[4];
      FUSENORM_UNROLL
      for (int k = 0; k < 4; ++k)
        words[k] = shared<TileCodes<Type>>().at[i][own][(4 * part + k) ^ own];
      store_16_bytes(target, words);
    }
  }
};

template <class Type>
FUSENORM_KERNEL(2 * wide_tile_threads)  // which caps the registers so that two blocks fit
void both_casts_kernel(FUSENORM_PARAMETER BothCasts problem) {
  const Strip<Type> strip(problem.columns);
  wait_for_previous_kernel();
  if (strip.in_height) {
    const int own_row = strip.top + strip.lane % product_multiple;
    const float largest = problem.largest[own_row];
    Piece<Type> rows[product_multiple];
    strip.load(problem.columns.x, strip.top, rows);
    const auto multipliers = strip.load_multipliers();
    const auto [scale, own] = row_scale(largest);
    if (strip.packet < product_multiple) problem.scales[own_row] = scale;
    char* target = problem.data.data + strip.top * problem.data.row_stride;
    FUSENORM_UNROLL
    for (int r = 0; r < product_multiple; ++r, target += problem.data.row_stride) {
      const float multiplier = shuffle_from(own, r, product_multiple);
      if (strip.in_width) store_codes<Type>(target, strip.packet, rows[r], multiplier);
      if (r % 4 == 3) strip.transpose(r / 4, rows + r - 3, multipliers);
    }
  }
  sync_block();
  strip.store_transposed();
}

// The columns' largest magnitudes in dgate and in dup, as each warp has found them so far.
struct WarpColumns {
  uint32_t words[2][wide_tile_warps][4][warp_lanes];
};

// Replaces gate and up with their gradients, and dy with the activation's result.
template <class Type, class Function>
FUSENORM_DEVICE void pull_back(Function function, Piece<Type>& gate, Piece<Type>& up,
                               Piece<Type>& dy) {
  FUSENORM_UNROLL
  for (int i = 0; i < elements<Type>; i += 2) {
    float gates[] = {gate.at(i), gate.at(i + 1)}, ups[] = {up.at(i), up.at(i + 1)};
    const auto result = [&](int k) {
      return Activations<Math>::to_gradients(function, no_limit, dy.at(i + k), gates[k], ups[k]);
    };
    dy.set_pair(i, result(0), result(1));
    gate.set_pair(i, gates[0], gates[1]);
    up.set_pair(i, ups[0], ups[1]);
  }
}

template <class Type>
FUSENORM_KERNEL(2 * wide_tile_threads)
void gated_cast_kernel(FUSENORM_PARAMETER GatedCast problem) {
  const Strip<Type> strip(problem.columns);
  wait_for_previous_kernel();
  const auto column = [&](int half, int warp, int word) -> uint32_t& {
    return shared<WarpColumns>().words[half][warp][word][strip.lane];
  };
  FUSENORM_UNROLL
  for (int k = 0; k < 8; ++k) column(k / 4, strip.warp, k % 4) = 0;

  for (int quarter = 0; quarter < (strip.in_height ? 4 : 0); ++quarter) {
    const int first = strip.top + 4 * quarter;
    Piece<Type> halves[2][4], y[4];
    strip.load(problem.columns.x, first, halves[0]);
    strip.load(problem.up, first, halves[1]);
    strip.load(problem.dy, first, y);
    Activations<Math>::visit(problem.kind, [&](auto function) {
      FUSENORM_UNROLL
      for (int r = 0; r < 4; ++r) pull_back<Type>(function, halves[0][r], halves[1][r], y[r]);
    });
    const auto multipliers = strip.load_multipliers();  // each time, for want of registers
    strip.store(problem.dgate, first, halves[0]);
    strip.store(problem.dup, first, halves[1]);
    Partials<8> largest;
    FUSENORM_UNROLL
    for (int k = 0; k < 8; ++k) {
      const int half = k / 4, i = k % 4;  // a row, and then a word
      largest.at[k] = largest_in<Type>(halves[half][i]);
      uint32_t& word = column(half, strip.warp, i);
      FUSENORM_UNROLL
      for (const Piece<Type>& row : halves[half]) word = larger_word<Type>(word, row.words[i]);
    }
    const float own = across_lanes<Largest>(largest, warp_lanes);
    strip.transpose(quarter, y, multipliers);
    const int64_t run = 2 * block_x() + strip.lane / 4;
    if (strip.lane < 8)
      problem.maxima.data[run * problem.extent.rows + first + strip.lane % 4] = own;
  }

  sync_block();
  strip.store_transposed();
  // The first warp finishes dgate's columns, and the second dup's.
  if (strip.warp >= 2 || !strip.in_width || block_yz() >= problem.exponents.rows) return;
  Piece<Type> all;
  FUSENORM_UNROLL
  for (int k = 0; k < 4 * wide_tile_warps; ++k)
    all.words[k % 4] = larger_word<Type>(all.words[k % 4], column(strip.warp, k / 4, k % 4));
  const int64_t run = 2 * block_yz() + strip.warp;
  store_exponents<Type>(problem.exponents.data + run * problem.extent.width, strip.packet, all);
}

FUSENORM_KERNEL(maxima_threads)
void row_maxima_kernel(FUSENORM_PARAMETER RowMaxima problem) {
  constexpr int in_flight = 16;
  const int64_t own = int64_t{block_x()} * maxima_threads + thread_x(), runs = problem.maxima.runs;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (own >= problem.extent.width) return;
  float largest = 0;
  for (int64_t first = 0; first < runs; first += in_flight) {
    float found[in_flight];
    FUSENORM_UNROLL
    for (int i = 0; i < in_flight; ++i)
      found[i] = problem.maxima.data[smaller(first + i, runs - 1) * problem.extent.width + own];
    largest = Largest::of(largest, pairwise<Largest, in_flight>(found));
  }
  problem.largest[own] = largest;
}

}  // namespace
}  // namespace row_fp8

void launch_planned(const ColumnCast& problem, const LaunchShape& shape,
                    const DeviceScope& device) {
  const auto kernel = row_fp8::for_dtype(
      problem.x.dtype, []<class Type>(Type) { return &row_fp8::column_cast_kernel<Type>; });
  launch(kernel, shape, device, problem);
}

void launch_planned(const BothCasts& problem, const LaunchShape& shape, const DeviceScope& device) {
  const auto kernel = row_fp8::for_dtype(
      problem.columns.x.dtype, []<class Type>(Type) { return &row_fp8::both_casts_kernel<Type>; });
  launch(kernel, shape, device, problem);
}

void launch_planned(const GatedCast& problem, const LaunchShape& shape, const DeviceScope& device) {
  const auto kernel = row_fp8::for_dtype(
      problem.columns.x.dtype, []<class Type>(Type) { return &row_fp8::gated_cast_kernel<Type>; });
  launch(kernel, shape, device, problem);
}

void launch_planned(const RowMaxima& problem, const LaunchShape& shape, const DeviceScope& device) {
  launch(row_fp8::row_maxima_kernel, shape, device, problem);
}

}  // namespace fusenorm::cuda
