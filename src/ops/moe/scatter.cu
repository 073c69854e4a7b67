// y[rows[t, j]] = weights[t, j] * x[t], and dweights[t, j] = x[t] . y[rows[t, j]].
//
// A plain scatter reads a token once, and writes all its rows. With FP8 or dweights a team takes
// one slot, so a token's teams run together and all but one find its row in L2. Whoever has a slot
// also zeroes the row of that number, if no expert has it.
//
// A caller may drop a choice after routing, which leaves a gap among an expert's rows. Only all the
// slots together show where, so the grid's first blocks search for gaps while the others move rows.
#include "cuda/sink.cuh"
#include "ops/moe/moved.cuh"
#include "ops/moe/plan.hpp"

namespace fusenorm::cuda {
namespace {

FUSENORM_DEVICE bool searches(const MoeScatter& problem) {
  return block_yz() < moe::searching_blocks(problem);
}

FUSENORM_DEVICE Place place_of(const MoeScatter& problem) {
  return {.block = block_yz() - moe::searching_blocks(problem)};
}

// A byte for each row that a block searches, so that marking one needs no atomic.
struct Taken {
  uint32_t words[moe::searched_rows / 4];
};

// Marks those of the `count` rows from `first` on that a slot has.
FUSENORM_DEVICE void mark_taken(const MoeScatter& problem, int teams, int first, int count,
                                Taken& taken) {
  constexpr int batch = 16;  // loads in flight
  const int slots = static_cast<int>(problem.extent.rows);
  const int threads = static_cast<int>(threads_x()) * teams;
  const int thread = static_cast<int>(thread_y() * threads_x() + thread_x());
  for (int word = thread; 4 * word < count; word += threads) taken.words[word] = 0;
  sync_block();
  for (int slot = thread; slot < slots; slot += batch * threads) {
    unsigned places[batch];
    FUSENORM_UNROLL
    for (int i = 0; i < batch; ++i) {
      const int own = slot + i * threads;
      places[i] = own < slots ? static_cast<unsigned>(problem.rows[own]) : ~0U;
    }
    FUSENORM_UNROLL
    for (int i = 0; i < batch; ++i) {
      const unsigned place = places[i] - first;
      if (place < static_cast<unsigned>(count)) reinterpret_cast<uint8_t*>(taken.words)[place] = 1;
    }
  }
  sync_block();
}

// Skips from `start` over the words whose places before `end` are all marked.
FUSENORM_DEVICE int skip_taken(const Taken& taken, int start, int end) {
  const int lane = static_cast<int>(thread_y() * threads_x() + thread_x()) % warp_lanes;
  for (int base = start / 4 * 4; base < end; base += 4 * warp_lanes) {
    const int own = base + 4 * lane;
    const bool has_gap = own < end && count_bits(taken.words[own / 4]) < smaller(end - own, 4);
    const uint32_t lanes = ballot(has_gap);
    if (lanes != 0) return larger(start, base + 4 * count_bits(~lanes & (lanes - 1)));
  }
  return end;
}

// Calls clear(row) with the whole block until no gap is left. A team without one gets -1.
template <class Clear>
FUSENORM_DEVICE void for_each_gap(const MoeScatter& problem, int teams, Clear clear) {
  const int first = static_cast<int>(block_yz()) * moe::searched_rows;
  const int64_t total = smaller(problem.offsets.total(), problem.extent.rows);
  const int used = static_cast<int>(smaller<int64_t>(total - first, moe::searched_rows));
  if (total <= first) return;
  Taken& taken = shared<Taken>();
  mark_taken(problem, teams, first, used, taken);

  // Every warp reads all the marks, and so takes the same turns.
  for (int next = skip_taken(taken, 0, used); next < used;
       next = skip_taken(taken, next + teams, used)) {
    const int own = next + static_cast<int>(thread_y());
    const bool is_gap = own < used && reinterpret_cast<uint8_t*>(taken.words)[own] == 0;
    clear(is_gap ? first + own : -1);
  }
}

template <class Variant>
FUSENORM_KERNEL(backward_threads)
void spread_kernel(FUSENORM_PARAMETER MoeScatter problem, FUSENORM_PARAMETER Geometry geometry) {
  constexpr int batch = Variant::uniform ? 8 : 1;
  const Team<Variant> team(geometry, problem.tokens, place_of(problem));
  if (searches(problem)) {
    return for_each_gap(problem, geometry.teams, [&](int row) {
      TileAccess<Variant>{problem.permuted, moved(team.columns(), row)}.store(
          problem.sink.plain, Values<Variant::vectors>{});
    });
  }
  const Tile tile = team.tile(team.first_row());
  const auto x = TileAccess<Variant>{problem.tokens, tile}.start_load(problem.x);
  const int64_t total = problem.offsets.total();
  const auto store = [&](int64_t row, const Values<Variant::vectors>& values) {
    TileAccess<Variant>{problem.permuted, moved(tile, row)}.store(problem.sink.plain, values);
  };
  for (int first = 0; first < problem.choices; first += batch) {
    const Choices<batch> choices(problem, tile.row, first);
    FUSENORM_UNROLL
    for (int j = 0; j < batch; ++j) {
      Values<Variant::vectors> values = x.unpack();
      values.scale(choices.weights[j]);
      store(choices.rows[j], values);
    }
  }
  if ((tile.row - thread_y() + geometry.teams) * problem.choices <= total) return;
  for (int choice = 0; choice < problem.choices; ++choice) {
    const int64_t slot = tile.row * problem.choices + choice;
    store(slot < total ? -1 : slot, {});
  }
}

// Zeros that no compiler can tell are equal. Where both halves of a word of FP8 are the same
// conversion, CUDA 12.9's assembler fills the upper one from an unrelated register.
template <int kVectors>
FUSENORM_DEVICE Values<kVectors> distinct_zeros(float zero) {
  Values<kVectors> values;
  values.fill([&](int j, int i) { return zero * static_cast<float>(j * vector_width + i + 1); });
  return values;
}

// The whole block calls this. A team without a row gives -1.
template <class Variant, bool kQuantized>
FUSENORM_DEVICE void clear_row(const MoeScatter& problem, Team<Variant>& team, int64_t given,
                               float zero) {
  const Sink& sink = problem.sink;
  const int64_t row = given < 0 ? past_every_row(problem.extent, sink) : given;
  if (!kQuantized && !sink.plain) return;
  const auto zeros = load_row(team, row, [&](const Tile&) {
    return distinct_zeros<Variant::vectors>(kQuantized && Variant::codes == Codes::fp8 ? zero : 0);
  });
  write_row<kQuantized>(sink, team, zeros);
}

// It either quantises or has dweights.
template <class Variant, bool kQuantized>
FUSENORM_KERNEL(Variant::most_threads)
void scatter_kernel(FUSENORM_PARAMETER MoeScatter problem, FUSENORM_PARAMETER Geometry geometry,
                    float zero) {
  using Floats = Values<Variant::vectors>;
  Team<Variant> team(geometry, problem.extent, place_of(problem));
  if (searches(problem)) {
    return for_each_gap(problem, geometry.teams, [&](int row) {
      clear_row<Variant, kQuantized>(problem, team, row, pinned(zero));
    });
  }
  const int64_t slot = team.first_row(), total = problem.offsets.total();
  const int64_t target = team.has(slot) ? problem.row_of(slot) : -1;
  const int64_t row = target < 0 ? past_every_row(problem.extent, problem.sink) : target;
  const float weight = problem.weights && target >= 0 ? problem.weights.read(slot) : 1.0F;
  const auto start_x = [&](Tile tile) {
    if (!Variant::streamed) tile = team.tile(slot);  // so that the load need not wait for `target`
    tile.row = problem.per_token.divide_short(static_cast<uint32_t>(slot));
    return TileAccess<Variant>{problem.tokens, tile}.start_load(problem.x);
  };

  if constexpr (!kQuantized) {
    const int64_t later = slot + geometry.rows_ahead;
    const int64_t ahead = later != slot && team.has(later) ? problem.row_of(later) : -1;
    struct Both {
      Floats x, products;
    };
    const auto both = load_row(team, row, [&](const Tile& tile) {
      const auto x = start_x(tile);
      const auto y = TileAccess<Variant>{problem.extent, tile}.start_load(problem.y);
      if (!Variant::streamed && ahead >= 0) team.prefetch(ahead, problem.y);
      Both state{x.unpack(), y.unpack()};
      state.products.multiply(state.x);
      return state;
    });
    const float dot = both.template reduce<Sum>([](const Both& state) { return state.products; });
    if (team.leads() && team.has(slot)) problem.dweights.write(slot, target < 0 ? 0 : dot);
    both.finish([&](const Tile& tile, Both& state) {
      state.x.scale(weight);
      if (problem.sink.plain)
        TileAccess<Variant>{problem.extent, tile}.store(problem.sink.plain, state.x);
    });
  } else {
    quantize_row(problem.sink, team,
                 load_row(team, row, [&](const Tile& tile) { return start_x(tile).unpack(); }));
  }
  if (slot - thread_y() + geometry.teams > total)
    clear_row<Variant, kQuantized>(problem, team, slot < total ? -1 : slot, zero);
}

}  // namespace

void launch_planned(const MoeScatter& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<moe::scatter_is_built, having<moe::with_fp8>>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    if constexpr (Chosen::options != 0) {
      launch(scatter_kernel<Variant, Chosen::has(moe::with_fp8)>, plan.shape(), device, problem,
             plan.geometry, 0.0F);
    } else if (problem.sink.plain) {
      launch(spread_kernel<Variant>, plan.shape(), device, problem, plan.geometry);
    }
  });
}

}  // namespace fusenorm::cuda
