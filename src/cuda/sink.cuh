// The last stage of every forward kernel: store the row, quantise it, or both.
#pragma once

#include "cuda/row.cuh"

namespace fusenorm::cuda {

// A row for a team that must write nothing, not even the scales' padding.
FUSENORM_DEVICE int64_t past_every_row(const Extent& extent, const Sink& sink) {
  return larger(extent.rows, sink.scales.padded_rows);
}

template <int kVectors>
FUSENORM_DEVICE Values<kVectors> magnitudes(Values<kVectors> values) {
  values.update([](float value) { return Math::absolute(value); });
  return values;
}

template <class Variant>
FUSENORM_DEVICE GroupScale choose_for(float largest, const Scales& scales) {
  return Variant::other_format ? choose_other_scale(largest, scales)
                               : choose_scale(largest, scales);
}

template <class Variant>
FUSENORM_DEVICE void write_for(const Scales& scales, int64_t row, int64_t group, float scale) {
  if constexpr (Variant::other_format)
    return scales.write_any(row, group, scale);
  else
    scales.write(row, group, scale);
}

// A vector is one word, and never straddles the row's end.
template <class Variant>
FUSENORM_DEVICE void store_fp4(const Extent& extent, const Stream& stream, const Tile& tile,
                               const Values<Variant::vectors>& values) {
  const int64_t stride = Variant::ragged ? stream.column_stride : 1;
  char* first = row_start<Variant>(extent, stream, tile.row) + tile.column / 2 * stride;
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    uint32_t word = 0;
    FUSENORM_UNROLL
    for (int i = 0; i < vector_width; ++i) word |= encode_e2m1<uint32_t>(values.at[j][i]) << 4 * i;
    char* target = first + j * tile.step / 2 * stride;
    if (!tile.holds(j)) continue;
    if constexpr (Variant::ragged) {
      for (int i = 0; i < 4; ++i) target[i * stride] = static_cast<char>(word >> 8 * i);
    } else {
      *reinterpret_cast<uint32_t*>(target) = word;
    }
  }
}

// Writes the scales of the tile's groups and applies them. Each lane does the divisions for one of
// its vectors only, and gets the others' results from its neighbours.
template <class Variant>
FUSENORM_DEVICE void scale_groups(const Scales& scales, const Team<Variant>& team, const Tile& tile,
                                  Values<Variant::vectors>& values) {
  using Index = typename Variant::Index;
  const int group_lanes = (1 << scales.group_shift) / vector_width;
  const int lanes = Variant::vectors == 4 ? group_lanes : smaller(group_lanes, team.lanes());
  float largest =
      across_lanes<Largest>(within_vectors<Largest, Variant>(tile, magnitudes(values)), lanes);
  // In a narrow team, a group covers several of a thread's vectors.
  if (Variant::vectors < 4 && lanes < group_lanes)
    largest = butterfly<Largest>(largest, 2 * lanes < group_lanes ? Variant::leaves : 2);
  const GroupScale mine = choose_for<Variant>(largest, scales);
  const unsigned place = thread_x() & (lanes - 1);
  const Index group = (static_cast<Index>(tile.column) + place * tile.step) >> scales.group_shift;
  if (place < Variant::vectors &&
      group << scales.group_shift < team.origin + static_cast<Index>(team.extent.width) &&
      static_cast<Index>(tile.row) < static_cast<Index>(scales.padded_rows)) {
    write_for<Variant>(scales, tile.row, group, mine.scale);
  }
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    const float multiplier = shuffle_from(mine.multiplier, j, Variant::leaves);
    FUSENORM_UNROLL
    for (int i = 0; i < vector_width; ++i) values.at[j][i] *= multiplier;
  }
}

template <class Variant, class Row>
FUSENORM_DEVICE void quantize_row(const Sink& sink, Team<Variant>& team, const Row& row) {
  using Floats = Values<Variant::vectors>;
  const Scales& scales = sink.scales;
  const auto rounded =
      row.then([&](const Tile&, Floats& values) { round_to<Variant>(sink.rounding, values); });

  float row_multiplier = 0;
  const bool fixed = !Variant::other_format && Variant::rarely(scales.fixed);
  const bool per_row = Variant::rarely(scales.per_row);
  if (fixed) {
    row_multiplier = 1.0F / scales.fixed_scale();
  } else if (per_row) {
    const GroupScale chosen = choose_for<Variant>(
        rounded.template reduce<Largest>([](const Floats& values) { return magnitudes(values); }),
        scales);
    if (team.leads() && row.index() < scales.padded_rows) {
      write_for<Variant>(scales, row.index(), 0, chosen.scale);
    }
    row_multiplier = chosen.multiplier;
  }

  rounded.finish([&](const Tile& tile, Floats& values) {
    if (sink.plain) TileAccess<Variant>{team.extent, tile}.store(sink.plain, values);
    if (fixed) {
      // The cast would saturate an infinity.
      values.update([&](float value) {
        const bool finite = Math::absolute(value) < reinterpret_bits<float>(infinity_bits);
        return finite ? value * row_multiplier : reinterpret_bits<float>(nan_bits);
      });
    } else if (per_row) {
      values.scale(row_multiplier);
    } else {
      scale_groups(scales, team, tile, values);
    }
    if constexpr (Variant::other_format) {
      if (scales.is_fp4()) return store_fp4<Variant>(team.extent, sink.fp8, tile, values);
      store_as<Variant, Int8>(team.extent, sink.fp8, tile, values);
    } else if (Variant::usual || sink.fp8.dtype == DType::float8_e4m3) {
      store_as<Variant, E4M3>(team.extent, sink.fp8, tile, values);
    } else {
      store_as<Variant, E5M2>(team.extent, sink.fp8, tile, values);
    }
  });
}

template <bool kQuantized, class Variant, class Row>
FUSENORM_DEVICE void write_row(const Sink& sink, Team<Variant>& team, const Row& row) {
  if constexpr (kQuantized) {
    quantize_row(sink, team, row);
  } else {
    row.finish([&](const Tile& tile, const Values<Variant::vectors>& values) {
      TileAccess<Variant>{team.extent, tile}.store(sink.plain, values);
    });
  }
}

}  // namespace fusenorm::cuda
