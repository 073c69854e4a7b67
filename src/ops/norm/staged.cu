// The usual norms on dense rows that are no whole number of vectors.
//
// Such rows start anywhere, but a block's rows together are one aligned stretch. The block copies
// that to shared memory, where each thread takes one piece of a row, and copies it out again.
// Neighbouring threads take the same piece of neighbouring rows, so a short last piece costs only
// its own columns.
#include <cstring>

#include "cuda/norm.cuh"
#include "ops/norm/plan.hpp"

namespace fusenorm::cuda {
namespace {

constexpr int vectors = norm::piece / vector_width;
constexpr int most_pieces = norm::staged_width / norm::piece;
constexpr int most_threads = norm::staged_threads;

// Of a column's weight. The gaps put the pieces of one warp in different banks.
FUSENORM_INLINE constexpr int slot_of(int column) { return column + column / norm::piece * 4; }

struct Stage {
  alignas(16) float weight[slot_of(norm::staged_width)], bias[slot_of(norm::staged_width)];
  alignas(16) uint16_t rows[most_threads * norm::piece];  // x, then y, then FP8
  // A row's are in whole fours. The spare ones stay -0, which changes no sum and no magnitude.
  Four partials[most_threads / 2];
  float results[most_threads];
};

// Each thread brings a vector.
template <class Type, bool kCentred>
FUSENORM_DEVICE void copy_weights(const NormForward& problem) {
  const int column = static_cast<int>(thread_x()) * vector_width;
  const int remaining = static_cast<int>(problem.extent.width) - column;
  if (remaining <= 0) return;
  const Tile tile{.row = 0, .column = column, .step = 0, .remaining = remaining, .last_pass = true};
  const auto copy = [&](const Stream& stream, float offset, float* target) {
    Values<1> values;
    values.fill([&](int, int) { return offset; });
    if (stream)
      TileAccess<Variant<Type, 1, Form::any, true>>{problem.extent, tile}.weigh(values, stream,
                                                                                Plus{});
    uint32_t words[vector_width];
    std::memcpy(words, &values, sizeof words);
    store_words<sizeof words>(reinterpret_cast<char*>(target + slot_of(column)), words);
  };
  copy(problem.weight, problem.weight_offset, shared<Stage>().weight);
  if (kCentred) copy(problem.bias, Sum::identity, shared<Stage>().bias);
}

template <class Type, bool kCentred>
FUSENORM_DEVICE void copy_in(const NormForward& problem, const uint16_t* source, int count) {
  Stage& stage = shared<Stage>();
  const int thread = thread_x(), threads = threads_x();
  const int whole = count / vector_width;
  uint32_t words[vectors][4]{};
  FUSENORM_UNROLL
  for (int j = 0; j < vectors; ++j) {
    const int index = thread + j * threads;
    load_16_bytes<Reuse::once>(reinterpret_cast<const char*>(source + index * vector_width),
                               index < whole, words[j]);
  }
  copy_weights<Type, kCentred>(problem);
  if (thread < most_threads / 2)
    stage.partials[thread] = {Sum::identity, Sum::identity, Sum::identity, Sum::identity};
  FUSENORM_UNROLL
  for (int j = 0; j < vectors; ++j) {
    const int index = thread + j * threads;
    if (index < whole)
      store_16_bytes(reinterpret_cast<char*>(stage.rows + index * vector_width), words[j]);
  }
  if (const int last = whole * vector_width + thread; last < count) stage.rows[last] = source[last];
}

template <class Code>
FUSENORM_DEVICE void copy_out(int count, Code* target) {
  const auto* source = reinterpret_cast<const Code*>(shared<Stage>().rows);
  const int thread = thread_x(), whole = count / vector_width * vector_width;
  FUSENORM_UNROLL
  for (int j = 0; j < vectors; ++j) {
    const int index = (thread + j * static_cast<int>(threads_x())) * vector_width;
    if (index >= whole) break;
    uint32_t words[2 * sizeof(Code)];
    std::memcpy(words, __builtin_assume_aligned(source + index, sizeof words), sizeof words);
    store_words<sizeof words>(reinterpret_cast<char*>(target + index), words);
  }
  if (const int last = whole + thread; last < count) target[last] = source[last];
}

// A thread's columns of one of the block's rows.
template <class Type>
class Piece {
 public:
  // The block has room for `places` rows, of which `rows` exist.
  FUSENORM_DEVICE Piece(int width, int places, int rows)
      : row(static_cast<int>(thread_x() % places)),
        column(static_cast<int>(thread_x() / places) * norm::piece),
        rows_(rows),
        fours_(divide_up(width, 4 * norm::piece)),
        start_(row * width + column),
        count_(row < rows ? width - column : 0) {
    const uint16_t* codes = shared<Stage>().rows + start_;
    for_each_vector([&](int j, int count) {
      at_[j].fill([&](int, int i) {
        return Packed<Type, 1>::widen(i < count ? codes[j * vector_width + i] : 0);
      });
    });
  }

  // Calls step(values, the slot of their first weight) for each vector.
  template <class Step>
  FUSENORM_DEVICE void update(Step step) {
    FUSENORM_UNROLL
    for (int j = 0; j < vectors; ++j) {
      if (j * vector_width < count_) step(at_[j], slot_of(column) + j * vector_width);
    }
  }

  // finish(the pairwise reduction of term(value) over the row). That runs once for each row.
  template <class Operation, class Term, class Finish>
  FUSENORM_DEVICE float reduce(Term term, Finish finish) const {
    float totals[vectors];
    FUSENORM_UNROLL
    for (float& total : totals) total = Operation::identity;
    for_each_vector([&](int j, int count) {
      Values<1> terms;
      terms.fill(
          [&](int, int i) { return i < count ? term(at_[j].at[0][i]) : Operation::identity; });
      totals[j] = pairwise<Operation, vector_width>(terms.at[0]);
    });
    Stage& stage = shared<Stage>();
    const unsigned piece = static_cast<unsigned>(column) / norm::piece;
    if (count_ > 0)
      stage.partials[fours_ * row + piece / 4].at[piece % 4] = pairwise<Operation, vectors>(totals);
    sync_block();
    if (static_cast<int>(thread_x()) < rows_)
      stage.results[row] = finish(across_pieces<Operation>());
    sync_block();
    return row < rows_ ? stage.results[row] : 0;
  }

  template <class Target>
  FUSENORM_DEVICE void store() const {
    using Source = Packed<Target, 1>;
    auto* codes = reinterpret_cast<typename Source::Code*>(shared<Stage>().rows) + start_;
    for_each_vector([&](int j, int count) {
      const Source packed = Source::from(at_[j]);
      FUSENORM_UNROLL
      for (int i = 0; i < vector_width; ++i) {
        if (i < count)
          codes[j * vector_width + i] = static_cast<typename Source::Code>(packed.code(0, i));
      }
    });
  }

  const int row, column;

 private:
  // Calls function(vector, its count), which is a constant for a whole one.
  template <class Function>
  FUSENORM_DEVICE void for_each_vector(Function function) const {
    FUSENORM_UNROLL
    for (int j = 0; j < vectors; ++j) {
      if (const int left = count_ - j * vector_width; left >= vector_width) {
        function(j, vector_width);
      } else if (left > 0) {
        function(j, left);
      }
    }
  }

  template <class Operation>
  [[nodiscard]] FUSENORM_DEVICE float across_pieces() const {
    constexpr int most_fours = divide_up(most_pieces, 4), leaves = leaves_for<most_fours>;
    const Four* partials = shared<Stage>().partials + fours_ * row;
    float totals[leaves];
    FUSENORM_UNROLL
    for (float& total : totals) total = Operation::identity;
    FUSENORM_UNROLL
    for (int j = 0; j < most_fours; ++j) {
      if (j >= fours_) break;
      const Four four = partials[j];
      totals[j] = pairwise<Operation, 4>(four.at);
    }
    return pairwise<Operation, leaves>(totals);
  }

  const int rows_, fours_, start_, count_;
  Values<1> at_[vectors]{};
};

// Leaves y, not yet rounded, in the piece. `first` is the block's first row.
template <class Type, bool kCentred>
FUSENORM_DEVICE void normalise(const NormForward& problem, uint32_t first, Piece<Type>& piece) {
  const auto save = [&](int place, float value) {
    if (problem.statistics != nullptr) problem.saved(first + piece.row)[place] = value;
    return value;
  };
  if constexpr (kCentred) {
    const float mean =
        piece.template reduce<Sum>([](float value) { return value; },
                                   [&](float sum) { return save(1, sum / problem.divisor); });
    piece.update([&](Values<1>& values, int) { values.update([&](float v) { return v - mean; }); });
  }
  const float r = piece.template reduce<Sum>(
      [](float value) { return value * value; },
      [&](float squares) { return save(0, inverse_root(squares, problem, problem.eps)); });
  const Stage& stage = shared<Stage>();
  piece.update([&](Values<1>& values, int slot) {
    values.scale(r);
    if (problem.round_before_weight) round_to<Variant<Type, 1>>({}, values);
    values.fill([&](int, int i) {
      const float weighed = values.at[0][i] * stage.weight[slot + i];
      return kCentred ? weighed + stage.bias[slot + i] : weighed;
    });
  });
}

template <class Type, bool kCentred, bool kQuantized>
FUSENORM_KERNEL(3 * most_threads)  // which leaves registers for three blocks
void staged_kernel(FUSENORM_PARAMETER NormForward problem, int places, unsigned rows_ahead) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Sink& sink = problem.sink;
  const int width = static_cast<int>(problem.extent.width);
  const uint32_t first = block_yz() * places, start = first * width;
  if (first >= problem.extent.rows) return;
  const auto rows = static_cast<int>(smaller<int64_t>(problem.extent.rows - first, places));
  const auto* x = reinterpret_cast<const uint16_t*>(problem.terms.x.data) + start;
  if (const int own = static_cast<int>(thread_x()) * norm::piece;
      rows_ahead != 0 && first + rows_ahead + places <= problem.extent.rows && own < places * width)
    prefetch_to_l2(x + int64_t{rows_ahead} * width + own);
  copy_in<Type, kCentred>(problem, x, rows * width);
  sync_block();

  Piece<Type> piece(width, places, rows);
  normalise<Type, kCentred>(problem, first, piece);
  if (sink.plain) {
    piece.template store<Type>();
    sync_block();
    copy_out(rows * width, reinterpret_cast<uint16_t*>(sink.plain.data) + start);
  }
  if constexpr (kQuantized) {
    piece.update([](Values<1>& values, int) { round_to<Variant<Type, 1>>({}, values); });
    const float multiplier = piece.template reduce<Largest>(
        [](float value) { return Math::absolute(value); },
        [&](float largest) {
          const GroupScale chosen = choose_scale(largest, sink.scales);
          sink.scales.write(first + piece.row, 0, chosen.scale);
          return chosen.multiplier;
        });
    piece.update([&](Values<1>& values, int) { values.scale(multiplier); });
    piece.template store<E4M3>();
    sync_block();
    copy_out(rows * width, reinterpret_cast<uint8_t*>(sink.fp8.data) + start);
  }
}

}  // namespace

void norm::launch_staged(const NormForward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<staged_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    launch(staged_kernel < typename Variant::Type, Variant::form == Form::layer,
           Chosen::has(with_fp8) >, plan.shape(), device, problem,
           static_cast<int>(plan.geometry.run), plan.geometry.rows_ahead);
  });
}

}  // namespace fusenorm::cuda
