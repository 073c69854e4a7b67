// FP8 with a scale for each row.
//
// A column's scale needs every row, so the transposed copy cannot come from the same read. This
// cast finds those scales on its way, and tiles.cu then uses them.
#include "core/activations.hpp"
#include "ops/row_fp8/pieces.cuh"

namespace fusenorm::cuda {
namespace row_fp8 {
namespace {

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

template <class Type, bool kGated>
auto row_cast_for(int vectors) {
  if (vectors == 1) return &row_cast_kernel<Type, 1, kGated>;
  return vectors == 2 ? &row_cast_kernel<Type, 2, kGated> : &row_cast_kernel<Type, 4, kGated>;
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

}  // namespace fusenorm::cuda
