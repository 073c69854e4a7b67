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

// Chooses and writes the scales of a kernel's codes.
template <Codes kCodes>
class Scaler {
 public:
  explicit FUSENORM_DEVICE Scaler(const Scales& given) : scales(known(given)), others_(scales) {}

  [[nodiscard]] FUSENORM_DEVICE bool is_fp4() const {
    return kCodes == Codes::mxfp4 || scales.is_fp4();
  }

  [[nodiscard]] FUSENORM_DEVICE GroupScale choose(float largest) const {
    if (kCodes == Codes::fp8) return choose_scale(largest, scales);
    if (kCodes == Codes::mxfp4 || scales.format > Format::nvfp4) return others_.mxfp4(largest);
    if (scales.format == Format::int8) return OtherScales::int8(largest);
    return others_.nvfp4(largest, [](float value) { return pack_pair(E4M3{}, value, 0); });
  }

  FUSENORM_DEVICE void write(int64_t row, int64_t group, float scale) const {
    if (is_fp4()) return scales.write_fp4(row, group, scale);
    scales.write(row, group, scale);
  }

  const Scales scales;

 private:
  // With constants for what the codes imply.
  static FUSENORM_DEVICE Scales known(Scales scales) {
    if (kCodes == Codes::fp8) scales.format = Format::fp8;
    if (kCodes == Codes::int8_rows || kCodes == Codes::int8_groups) {
      scales.per_row = kCodes == Codes::int8_rows;
      scales.format = Format::int8;
      scales.layout = ScaleLayout::row;
    }
    if (kCodes == Codes::nvfp4) scales.format = Format::nvfp4;
    if (kCodes == Codes::mxfp4) scales.format = larger(scales.format, Format::mxfp4_ceil);
    if (kCodes >= Codes::nvfp4) {
      scales.per_row = false;
      scales.group_shift = kCodes == Codes::nvfp4 ? 4 : 5;
    }
    return scales;
  }

  OtherScales others_;
};

// A vector is one word, and never straddles the row's end.
template <class Variant>
FUSENORM_DEVICE void store_fp4(const Extent& extent, const Stream& stream, const Tile& tile,
                               const Values<Variant::vectors>& values) {
  const int64_t stride = Variant::ragged ? stream.column_stride : 1;
  char* first = row_start<Variant>(extent, stream, tile.row) + tile.column / 2 * stride;
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j) {
    const uint32_t word = pack_e2m1(values.at[j]);
    char* target = first + j * tile.step / 2 * stride;
    if (!tile.holds(j)) continue;
    if constexpr (Variant::ragged) {
      for (int i = 0; i < 4; ++i) target[i * stride] = static_cast<char>(word >> 8 * i);
    } else {
      *reinterpret_cast<uint32_t*>(target) = word;
    }
  }
}

// Writes the scales of the tile's groups, and gives each vector's multiplier. Each lane does the
// divisions for one of its vectors only, and gets the others' results from its neighbours.
template <class Variant, class Whole>
FUSENORM_DEVICE void scale_groups(const Scaler<Whole::codes>& scaler, const Team<Whole>& team,
                                  const Tile& tile, const Values<Variant::vectors>& values,
                                  float* multipliers) {
  using Index = typename Variant::Index;
  const Scales& scales = scaler.scales;
  const int group_lanes = (1 << scales.group_shift) / vector_width;
  constexpr bool wide = Whole::team_lanes * vector_width >= 128;  // as any group
  const int lanes = wide ? group_lanes : smaller(group_lanes, team.lanes());
  float largest =
      across_lanes<Largest>(within_vectors<Largest, Variant>(tile, magnitudes(values)), lanes);
  // In a narrow team, a group covers several of a thread's vectors.
  if (!wide && lanes < group_lanes)
    largest = butterfly<Largest>(largest, 2 * lanes < group_lanes ? Variant::leaves : 2);
  const GroupScale mine = scaler.choose(largest);
  const unsigned place = thread_x() & (lanes - 1);
  const Index group = (static_cast<Index>(tile.column) + place * tile.step) >> scales.group_shift;
  if (place < Variant::vectors &&
      group << scales.group_shift < team.origin + static_cast<Index>(team.extent.width) &&
      static_cast<Index>(tile.row) < static_cast<Index>(scales.padded_rows)) {
    scaler.write(tile.row, group, mine.scale);
  }
  FUSENORM_UNROLL
  for (int j = 0; j < Variant::vectors; ++j)
    multipliers[j] = shuffle_from(mine.multiplier, j, Variant::leaves);
}

// A group's lanes can share the work of as many vectors: two with NVFP4, and else at least four.
template <class Variant>
FUSENORM_DEVICE void scale_tile(const Scaler<Variant::codes>& scaler, const Team<Variant>& team,
                                const Tile& tile, const Values<Variant::vectors>& values,
                                float* multipliers) {
  constexpr int most = Variant::codes == Codes::nvfp4 ? 2 : 4;
  for_each_part<Variant::vectors, most>([&]<int kFirst, int kCount>() {
    using Part = cuda::Variant<typename Variant::Type, kCount, Form::any, Variant::ragged>;
    Values<kCount> part;
    part.fill([&](int j, int i) { return values.at[kFirst + j][i]; });
    scale_groups<Part>(scaler, team, tile.from(kFirst), part, multipliers + kFirst);
  });
}

template <class Variant, class Row>
FUSENORM_DEVICE void quantize_row(const Sink& sink, Team<Variant>& team, const Row& row) {
  using Floats = Values<Variant::vectors>;
  constexpr bool fp8 = Variant::codes == Codes::fp8;
  const auto rounded = row.then([&](const Tile&, Floats& values) {
    if constexpr (Variant::lean && std::is_same_v<typename Variant::Type, BFloat16>) {
      // Above a zero, a bfloat16 is its own float. That takes more registers than pairs do.
      values.update(
          [](float value) { return reinterpret_bits<float>(pack_pair(BFloat16{}, 0, value)); });
    } else {
      round_to<Variant>(sink.rounding, values);
    }
  });

  const Scaler<Variant::codes> scaler(sink.scales);
  const Scales& scales = scaler.scales;
  float row_multiplier = 0;
  const bool fixed = fp8 && Variant::rarely(scales.fixed);
  // A ragged row has no whole groups. Of the other usual kernels, only the lean scale rows.
  const bool per_row =
      fp8 && Variant::usual ? Variant::ragged || (Variant::lean && scales.per_row) : scales.per_row;
  if (fixed) {
    row_multiplier = capped(1.0F / scales.fixed_scale());
  } else if (per_row) {
    const GroupScale chosen = scaler.choose(
        rounded.template reduce<Largest>([](const Floats& values) { return magnitudes(values); }));
    if (team.leads() && row.index() < scales.padded_rows) {
      scaler.write(row.index(), 0, chosen.scale);
    }
    row_multiplier = chosen.multiplier;
  }

  rounded.finish([&](const Tile& tile, Floats& values) {
    if (sink.plain) TileAccess<Variant>{team.extent, tile}.store(sink.plain, values);
    float multipliers[Variant::vectors];
    for (float& multiplier : multipliers) multiplier = row_multiplier;
    if (fixed) {
      // The cast would saturate an infinity.
      values.update([&](float value) {
        const bool finite = Math::absolute(value) < reinterpret_bits<float>(infinity_bits);
        return finite ? value : reinterpret_bits<float>(nan_bits);
      });
    } else if (!per_row) {
      scale_tile(scaler, team, tile, values, multipliers);
    }
    // Values that came from several branches would cost a permute for each four that are packed.
    values.fill([&](int j, int i) { return values.at[j][i] * multipliers[j]; });
    if constexpr (!fp8) {
      if (scaler.is_fp4()) return store_fp4<Variant>(team.extent, sink.fp8, tile, values);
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
