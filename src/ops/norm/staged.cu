// The usual norms on dense, narrow rows that are no whole number of vectors.
//
// Such rows start anywhere, but a block's rows together are one aligned stretch. The block copies
// that to shared memory, where each thread normalises one row by itself, and copies it out again.
#include <cstring>

#include "cuda/reduce.cuh"
#include "ops/norm/plan.hpp"

namespace fusenorm::cuda {
namespace {

constexpr int most_vectors = norm::staged_width / vector_width;
constexpr int most_elements = norm::staged_rows * norm::staged_width;

template <bool kQuantized>
struct Stage {
  alignas(16) float weight[norm::staged_width], bias[norm::staged_width];
  alignas(16) uint16_t values[most_elements];
  alignas(16) uint8_t codes[kQuantized ? most_elements : 16];
};

struct alignas(16) Chunk {
  uint32_t words[4];
};

FUSENORM_DEVICE void copy_in(const uint16_t* source, int count, uint16_t* staged) {
  const int thread = thread_x(), whole = count / vector_width;
  Chunk chunks[most_vectors]{};
  FUSENORM_UNROLL
  for (int j = 0; j < most_vectors; ++j) {
    const int index = thread + j * norm::staged_rows;
    load_16_bytes<Reuse::once>(reinterpret_cast<const char*>(source) + index * sizeof(Chunk),
                               index < whole, chunks[j].words);
  }
  FUSENORM_UNROLL
  for (int j = 0; j < most_vectors; ++j) {
    const int index = thread + j * norm::staged_rows;
    if (index < whole)
      store_16_bytes(reinterpret_cast<char*>(staged) + index * sizeof(Chunk), chunks[j].words);
  }
  if (const int last = whole * vector_width + thread; last < count) staged[last] = source[last];
}

FUSENORM_DEVICE void copy_out(const void* staged, int bytes, char* target) {
  const auto* source = static_cast<const char*>(staged);
  const int thread = thread_x(), whole = bytes / 16 * 16;
  for (int offset = 16 * thread; offset < whole; offset += 16 * norm::staged_rows) {
    Chunk chunk;
    std::memcpy(&chunk, __builtin_assume_aligned(source + offset, 16), sizeof chunk);
    store_16_bytes(target + offset, chunk.words);
  }
  if (const int last = whole + thread; last < bytes) target[last] = source[last];
}

template <class Type>
struct StagedRow {
  using Vector = Packed<Type, 1>;

  uint16_t* codes;
  int width;

  // Those past `count` read as zero.
  [[nodiscard]] FUSENORM_DEVICE Values<1> load(int column, int count) const {
    Values<1> values;
    values.fill([&](int, int i) { return Vector::widen(i < count ? codes[column + i] : 0); });
    return values;
  }

  // Calls function(first column, count, values) for each vector.
  template <class Function>
  FUSENORM_DEVICE void for_each_vector(Function function) const {
    int column = 0;
    for (; column + vector_width <= width; column += vector_width)
      function(column, vector_width, load(column, vector_width));
    function(column, width - column, load(column, width - column));
  }

  // The pairwise sum of term(value).
  template <class Term>
  [[nodiscard]] FUSENORM_DEVICE float sum(Term term) const {
    const auto within = [&](int column, int count) {
      Values<1> terms = load(column, count);
      terms.fill([&](int, int i) { return i < count ? term(terms.at[0][i]) : Sum::identity; });
      return pairwise<Sum, vector_width>(terms.at[0]);
    };
    const int whole = width / vector_width;
    const float last = within(whole * vector_width, width % vector_width);
    float totals[most_vectors];
    FUSENORM_UNROLL
    for (int j = 0; j < most_vectors; ++j) {
      totals[j] = j == whole ? last : Sum::identity;
      if (j < whole) totals[j] = within(j * vector_width, vector_width);
    }
    return pairwise<Sum, most_vectors>(totals);
  }
};

template <class Source, class Code>
FUSENORM_DEVICE void store_some(const Source& packed, int count, Code* target) {
  FUSENORM_UNROLL
  for (int i = 0; i < vector_width; ++i) {
    if (i < count) target[i] = static_cast<Code>(packed.code(0, i));
  }
}

// Leaves y in place of x, and returns its largest magnitude.
template <class Type, bool kCentred, class Stage>
FUSENORM_DEVICE float normalise_alone(const NormForward& problem, const Stage& stage,
                                      const StagedRow<Type>& row, int64_t index) {
  using Vector = Packed<Type, 1>;
  const float mean = kCentred ? row.sum([](float value) { return value; }) / problem.divisor : 0;
  const auto centre = [&](float value) { return kCentred ? value - mean : value; };
  const float squares = row.sum([&](float value) { return centre(value) * centre(value); });
  const float r = 1.0F / sqrtf(squares / problem.divisor + problem.eps);
  if (problem.statistics != nullptr) {
    problem.saved(index)[0] = r;
    if (kCentred) problem.saved(index)[1] = mean;
  }
  float largest = Largest::identity;
  row.for_each_vector([&](int column, int count, Values<1> values) {
    values.update([&](float value) { return centre(value) * r; });
    if (problem.round_before_weight) values = Vector::from(values).unpack();
    values.fill([&](int, int i) {
      const float weighed = values.at[0][i] * stage.weight[column + i];
      return kCentred ? weighed + stage.bias[column + i] : weighed;
    });
    const Vector y = Vector::from(values);
    store_some(y, count, row.codes + column);
    values = y.unpack();
    values.fill([&](int, int i) { return i < count ? Math::absolute(values.at[0][i]) : 0; });
    largest = Largest::of(largest, pairwise<Largest, vector_width>(values.at[0]));
  });
  return largest;
}

template <class Type>
FUSENORM_DEVICE float read_weight(const Stream& stream, int column) {
  const char* source = stream.data + column * stream.column_stride;
  if (stream.dtype == DType::float32) return *reinterpret_cast<const float*>(source);
  return Packed<Type, 1>::widen(*reinterpret_cast<const uint16_t*>(source));
}

template <class Type, bool kCentred, bool kQuantized>
FUSENORM_KERNEL(norm::staged_rows)
void staged_kernel(FUSENORM_PARAMETER NormForward problem) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Sink& sink = problem.sink;
  const int width = static_cast<int>(problem.extent.width), thread = thread_x();
  const int64_t first = int64_t{block_yz()} * norm::staged_rows, start = first * width;
  if (first >= problem.extent.rows) return;
  const auto rows =
      static_cast<int>(smaller<int64_t>(problem.extent.rows - first, norm::staged_rows));

  auto& stage = shared<Stage<kQuantized>>();
  copy_in(reinterpret_cast<const uint16_t*>(problem.terms.x.data) + start, rows * width,
          stage.values);
  FUSENORM_UNROLL
  for (int turn = 0; turn < norm::staged_width / norm::staged_rows; ++turn) {
    const int slot = thread + turn * norm::staged_rows, column = smaller(slot, width - 1);
    stage.weight[slot] = read_weight<Type>(problem.weight, column) + problem.weight_offset;
    if (kCentred)
      stage.bias[slot] = problem.bias ? read_weight<Type>(problem.bias, column) : Sum::identity;
  }
  sync_block();

  // At an odd width, every second row starts in a bank of its own.
  const int own = width % 2 == 0 ? thread : thread % warp_lanes * 2 + thread / warp_lanes;
  if (own < rows) {
    const StagedRow<Type> row{stage.values + own * width, width};
    const float largest = normalise_alone<Type, kCentred>(problem, stage, row, first + own);
    if constexpr (kQuantized) {
      const GroupScale chosen = choose_scale(largest, sink.scales);
      sink.scales.write(first + own, 0, chosen.scale);
      row.for_each_vector([&](int column, int count, Values<1> values) {
        values.scale(chosen.multiplier);
        store_some(Packed<E4M3, 1>::from(values), count, stage.codes + own * width + column);
      });
    }
  }
  sync_block();
  if (sink.plain) copy_out(stage.values, 2 * rows * width, sink.plain.data + 2 * start);
  if (kQuantized) copy_out(stage.codes, rows * width, sink.fp8.data + start);
}

}  // namespace

void norm::launch_staged(const NormForward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<staged_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    launch(staged_kernel < typename Variant::Type, Variant::form == Form::layer,
           Chosen::has(with_fp8) >, plan.shape(), device, problem);
  });
}

}  // namespace fusenorm::cuda
