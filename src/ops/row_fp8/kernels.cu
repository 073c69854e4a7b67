// FP8 with a scale for each row, and transposed with a scale for each column.
//
// A column's scale needs every row, so the two copies cannot come from one read. The row cast finds
// those scales on its way, and the column cast is then a pure stream without a barrier. The
// exception is a gated activation's gradients, whose own kernel finds all their scales.
#include "core/activations.hpp"
#include "cuda/packet.cuh"
#include "cuda/reduce.cuh"
#include "ops/row_fp8/plan.hpp"

namespace fusenorm::cuda {
namespace row_fp8 {
namespace {

template <class Type>
constexpr int elements = packet_bytes / sizeof(typename Type::Storage);

template <class Type>
using Piece = Packet<Type, elements<Type>>;

// Of each element by itself. Magnitudes of float16 are in the same order if read as bfloat16.
template <class Type>
FUSENORM_DEVICE uint32_t larger_word(uint32_t largest, uint32_t word) {
  if constexpr (std::is_same_v<Type, Float32>) {
    const float magnitude = Math::absolute(reinterpret_bits<float>(word));
    return reinterpret_bits<uint32_t>(Largest::of(reinterpret_bits<float>(largest), magnitude));
  } else {
    return larger_pair(BFloat16{}, largest, word & 0x7FFF7FFFU);
  }
}

template <class Type>
FUSENORM_DEVICE float largest_in(const Piece<Type>& piece) {
  Piece<Type> all;
  FUSENORM_UNROLL
  for (const uint32_t word : piece.words) all.words[0] = larger_word<Type>(all.words[0], word);
  return Largest::of(all.at(0), all.at(1));
}

// Four codes. `scaled` gives the value for each.
template <class Scaled>
FUSENORM_DEVICE uint32_t four_codes(int first, Scaled scaled) {
  return pack_pair(E4M3{}, scaled(first), scaled(first + 1)) |
         pack_pair(E4M3{}, scaled(first + 2), scaled(first + 3)) << 16;
}

// A byte for each element of a packet. `four` gives those from an element on.
template <class Type, class Four>
FUSENORM_DEVICE void store_bytes(void* row, int packet, Four four) {
  char* address = static_cast<char*>(row) + static_cast<unsigned>(packet * elements<Type>);
  if constexpr (elements<Type> == 4) {
    *reinterpret_cast<uint32_t*>(address) = four(0);
  } else {
    const uint32_t words[] = {four(0), four(4)};
    store_8_bytes(address, words);
  }
}

template <class Type>
FUSENORM_DEVICE void store_codes(void* row, int packet, const Piece<Type>& piece,
                                 float multiplier) {
  store_bytes<Type>(row, packet, [&](int first) {
    return four_codes(first, [&](int i) { return piece.at(i) * multiplier; });
  });
}

template <class Type>
FUSENORM_DEVICE void store_exponents(void* row, int packet, const Piece<Type>& largest) {
  store_bytes<Type>(row, packet, [&](int first) {
    uint32_t word = 0;
    FUSENORM_UNROLL
    for (int i = 0; i < 4; ++i) word |= scale_exponent(largest.at(first + i)) << 8 * i;
    return word;
  });
}

// Two sets, so that one barrier a batch is enough.
struct WarpMaxima {
  float at[2][held_packets * warp_lanes];
};

// What a thread holds of a batch of rows.
template <class Type, int kVectors, bool kGated>
struct Batch {
  static constexpr int rows = held_packets / kVectors;

  Piece<Type> pieces[rows][kVectors];

  static FUSENORM_DEVICE int packet(int segment, int j) {
    return (segment * kVectors + j) * static_cast<int>(threads_x()) + static_cast<int>(thread_x());
  }

  // Calls use(row, vector, address, whether the stream has that packet).
  template <class Use>
  static FUSENORM_DEVICE void each(const RowCast& problem, const Stream& stream, int top,
                                   int segment, Use use) {
    const int packets = static_cast<int>(problem.extent.width) / elements<Type>;
    FUSENORM_UNROLL
    for (int r = 0; r < rows; ++r) {
      const char* row = stream.data + (top + r) * stream.row_stride;
      FUSENORM_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const int at = packet(segment, j);
        use(r, j, row + static_cast<unsigned>(at * packet_bytes),
            top + r < static_cast<int>(problem.rows) && at < packets);
      }
    }
  }

  // It also starts the batch `ahead` rows earlier on its way to L2, unless that is 0.
  FUSENORM_DEVICE Batch(const RowCast& problem, int top, int segment, int ahead) {
    each(problem, problem.x, top, segment, [&](int r, int j, const char* address, bool exists) {
      load_16_bytes<Reuse::once>(address, exists, pieces[r][j].words);
    });
    if (ahead != 0 && top >= ahead && thread_x() % 2 == 0) {  // two packets share a sector
      const auto prefetch = [](int /*row*/, int /*vector*/, const char* address, bool exists) {
        if (exists) prefetch_to_l2(address);
      };
      each(problem, problem.x, top - ahead, segment, prefetch);
      if constexpr (kGated) each(problem, problem.up, top - ahead, segment, prefetch);
    }
    if constexpr (kGated) {  // in halves, since all of `up` does not fit the registers
      activate<0>(problem, top, segment);
      activate<1>(problem, top, segment);
    } else if constexpr (std::is_same_v<Type, Float32>) {
      if (problem.rounding == DType::bfloat16) round_to<BFloat16>();
      if (problem.rounding == DType::float16) round_to<Float16>();
    }
  }

  template <class Narrow>
  FUSENORM_DEVICE void round_to() {
    FUSENORM_UNROLL
    for (int k = 0; k < 2 * held_packets; ++k) {
      Piece<Type>& piece = pieces[k / 2 / kVectors][k / 2 % kVectors];
      Packet<Narrow, 2> pair;
      pair.set_pair(0, piece.at(k % 2 * 2), piece.at(k % 2 * 2 + 1));
      piece.set_pair(k % 2 * 2, pair.at(0), pair.at(1));
    }
  }

  template <int kHalf>
  FUSENORM_DEVICE void activate(const RowCast& problem, int top, int segment) {
    constexpr int half = held_packets / 2;
    Piece<Type> ups[half];
    each(problem, problem.up, top, segment, [&](int r, int j, const char* address, bool exists) {
      const int k = r * kVectors + j;
      if (k / half == kHalf) load_16_bytes<Reuse::once>(address, exists, ups[k % half].words);
    });
    Activations<Math>::visit(problem.kind, [&](auto function) {
      FUSENORM_UNROLL
      for (int k = kHalf * half; k < (kHalf + 1) * half; ++k) {
        Piece<Type>& piece = pieces[k / kVectors][k % kVectors];
        const auto gated = [&](int i) { return function(piece.at(i)).value * ups[k % half].at(i); };
        FUSENORM_UNROLL
        for (int i = 0; i < elements<Type>; i += 2) piece.set_pair(i, gated(i), gated(i + 1));
      }
    });
  }

  FUSENORM_DEVICE void raise(Partials<rows>& largest) const {
    FUSENORM_UNROLL
    for (int i = 0; i < held_packets; ++i) {
      float& row = largest.at[i / kVectors];
      row = Largest::of(row, largest_in<Type>(pieces[i / kVectors][i % kVectors]));
    }
  }
};

// Lane l gets the largest of row l % kRows.
template <int kRows>
FUSENORM_DEVICE float across_block(const Partials<kRows>& own, int turn) {
  float* warps = shared<WarpMaxima>().at[turn];
  const unsigned lane = thread_x() % warp_lanes, count = threads_x() / warp_lanes * kRows;
  const float warp = across_lanes<Largest>(own, warp_lanes);
  if (lane < kRows) warps[thread_x() / warp_lanes * kRows + lane] = warp;
  sync_block();
  float largest = 0;
  FUSENORM_UNROLL
  for (unsigned at = 0; at < kRows * warp_lanes; at += warp_lanes)
    largest = Largest::of(largest, at + lane < count ? warps[at + lane] : 0);
  return butterfly<Largest, kRows>(largest, warp_lanes);
}

// It starts at the last rows, which the kernel before has left in L2, and so leaves the first ones
// there for the column cast. Where blocks share a row, each reads all of it to find its scale.
template <class Type, int kVectors, bool kGated>
FUSENORM_KERNEL(forward_threads)
void row_cast_kernel(FUSENORM_PARAMETER RowCast problem, FUSENORM_PARAMETER Walk walk) {
  using Held = Batch<Type, kVectors, kGated>;
  const int packets = static_cast<int>(problem.extent.width) / elements<Type>;
  const int segment = static_cast<int>(block_x());
  const int step = walk.blocks * Held::rows;
  Piece<Type> columns[kVectors];
  wait_for_previous_kernel();

  int turn = 0;
  const int batch = walk.batches - 1 - static_cast<int>(block_yz());
  for (int top = batch * Held::rows; top >= 0; top -= step) {
    Partials<Held::rows> largest{};
    if (kVectors == held_packets && problem.data) {
      for (int other = 0; other < walk.segments; ++other) {
        if (other != segment) Held(problem, top, other, 0).raise(largest);
      }
    }
    const Held held(problem, top, segment, step);
    FUSENORM_UNROLL
    for (int i = 0; i < held_packets * 4; ++i) {
      const int r = i / 4 / kVectors, j = i / 4 % kVectors;
      uint32_t& word = columns[j].words[i % 4];
      word = larger_word<Type>(word, held.pieces[r][j].words[i % 4]);
    }
    if (!problem.data) continue;
    held.raise(largest);
    const auto [scale, own] = row_scale(across_block(largest, turn ^= 1));
    if (thread_x() < Held::rows && segment == 0) problem.scales[top + thread_x()] = scale;

    FUSENORM_UNROLL
    for (int r = 0; r < Held::rows; ++r) {
      const float multiplier = Held::rows == 1 ? own : shuffle_from(own, r, Held::rows);
      char* row = problem.data.data + (top + r) * problem.data.row_stride;
      FUSENORM_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        if (Held::packet(segment, j) >= packets) continue;
        store_codes<Type>(row, Held::packet(segment, j), held.pieces[r][j], multiplier);
      }
    }
  }

  let_next_kernel_start();
  if (problem.exponents.data == nullptr) return;
  uint8_t* partial = problem.exponents.data + block_yz() * problem.extent.width;
  FUSENORM_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    if (Held::packet(segment, j) >= packets) continue;
    store_exponents<Type>(partial, Held::packet(segment, j), columns[j]);
  }
}

struct WarpExponents {
  float at[forward_threads / warp_lanes][scale_columns];
};

FUSENORM_KERNEL(forward_threads)
void column_scales_kernel(FUSENORM_PARAMETER ColumnScales problem) {
  constexpr int across = scale_columns / 4, down = forward_threads / across, in_flight = 5;
  const int64_t width = problem.extent.width, left = int64_t{block_x()} * scale_columns;
  const unsigned own = thread_x() % across * 4;
  const int64_t rows = left + own < width ? problem.exponents.rows : 0;
  let_next_kernel_start();
  wait_for_previous_kernel();

  uint32_t largest[4] = {};
  for (int64_t top = thread_x() / across; top < rows; top += int64_t{in_flight} * down) {
    uint32_t words[in_flight];
    FUSENORM_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      const int64_t row = smaller<int64_t>(top + int64_t{i} * down, rows - 1);
      words[i] =
          *reinterpret_cast<const uint32_t*>(problem.exponents.data + row * width + left + own);
    }
    FUSENORM_UNROLL
    for (int i = 0; i < in_flight * 4; ++i)
      largest[i % 4] = larger(largest[i % 4], words[i / 4] >> i % 4 * 8 & 0xFFU);
  }
  auto& warps = shared<WarpExponents>().at;
  FUSENORM_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float warp = butterfly<Largest, across>(static_cast<float>(largest[i]), warp_lanes);
    if (thread_x() % warp_lanes < across) warps[thread_x() / warp_lanes][own + i] = warp;
  }
  sync_block();
  if (thread_x() >= scale_columns || left + thread_x() >= width) return;
  float exponent = 0;
  FUSENORM_UNROLL
  for (const auto& warp : warps) exponent = Largest::of(exponent, warp[thread_x()]);
  problem.scales[left + thread_x()] = Scales::from_exponent(static_cast<uint32_t>(exponent));
}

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

template <class Type, bool kGated>
auto row_cast_for(int vectors) {
  if (vectors == 1) return &row_cast_kernel<Type, 1, kGated>;
  return vectors == 2 ? &row_cast_kernel<Type, 2, kGated> : &row_cast_kernel<Type, 4, kGated>;
}

template <class Function>
auto for_dtype(DType dtype, Function function) {
  if (dtype == DType::bfloat16) return function(BFloat16{});
  return dtype == DType::float16 ? function(Float16{}) : function(Float32{});
}

}  // namespace
}  // namespace row_fp8

void launch_planned(const RowCast& problem, const row_fp8::Walk& walk, const DeviceScope& device) {
  const auto kernel = row_fp8::for_dtype(problem.x.dtype, [&]<class Type>(Type) {
    return problem.up ? row_fp8::row_cast_for<Type, true>(walk.vectors)
                      : row_fp8::row_cast_for<Type, false>(walk.vectors);
  });
  const LaunchShape shape{.grid_x = static_cast<unsigned>(walk.segments),
                          .grid_y = static_cast<unsigned>(walk.blocks),
                          .block_x = static_cast<unsigned>(walk.threads)};
  launch(kernel, shape, device, problem, walk);
}

void launch_planned(const ColumnScales& problem, const LaunchShape& shape,
                    const DeviceScope& device) {
  launch(row_fp8::column_scales_kernel, shape, device, problem);
}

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
