// The largest z of each row, and the sums of exp(z - top), of that times z - top, and of z.
//
// A thread sums its share of the row (walk.cuh) against a reference of its own, and keeps apart the
// sum of the tile that held its largest z. Once the block knows the row's largest, whoever holds it
// reads that one tile again, to find its place and leave it out. So neither costs the loop
// anything.
#include "cuda/reduce.cuh"
#include "ops/loss/walk.cuh"

namespace fusenorm::cuda {
namespace loss {
namespace {

using Steps = Softmax<Math>;

constexpr int nowhere = 0x7FFFFFFF;

FUSENORM_DEVICE bool is_nan(float z) { return !(z <= INFINITY); }

// A row that holds a NaN has that as its top.
FUSENORM_DEVICE bool is_top(float z, float top) { return z == top || is_nan(z); }

// Of columns, which travel in a float's bits.
struct First {
  static FUSENORM_DEVICE float of(float a, float b) {
    return reinterpret_bits<int>(a) < reinterpret_bits<int>(b) ? a : b;
  }
};

template <int kUse>
struct Slots {
  float at[most_warps];
};

// Every thread gets the result. Each use has its own slots, and so needs one barrier only.
template <class Operation, int kUse>
FUSENORM_DEVICE float across_block(float value) {
  float* slots = shared<Slots<kUse>>().at;
  value = butterfly<Operation>(value, warp_lanes);
  if (thread_x() % warp_lanes == 0) slots[thread_x() / warp_lanes] = value;
  sync_block();
  value = slots[0];
  for (unsigned warp = 1; warp < threads_x() / warp_lanes; ++warp)
    value = Operation::of(value, slots[warp]);
  return value;
}

template <class Operation>
FUSENORM_DEVICE float across_tile(const Floats& values) {
  float partials[vectors];
  FUSENORM_UNROLL
  for (int j = 0; j < vectors; ++j) partials[j] = pairwise<Operation, vector_width>(values.at[j]);
  return pairwise<Operation, vectors>(partials);
}

// Returns z, with -inf past the row's end, and adds it to `total`.
template <class Variant, bool kCapped>
FUSENORM_DEVICE Floats load_z(const Loss& problem, const Tile& tile, float& total) {
  Floats z = TileAccess<Variant>{problem.extent, tile}.load(problem.logits);
  z.update([&](float logit) { return Steps::transformed<kCapped>(problem, logit).value; });
  total += across_tile<Sum>(z);  // what the tile does not hold was read as zero
  if (!tile.holds(vectors - 1, vector_width - 1))
    z.fill([&](int j, int i) { return tile.holds(j, i) ? z.at[j][i] : -INFINITY; });
  return z;
}

struct Share {
  float reference = -FLT_MAX;
  float sum = 0, held = 0, weighted = 0;  // `held` is the sum of the tile at `best`
  float top = -INFINITY;
  int best = 0;

  FUSENORM_DEVICE void move_to(float higher) {
    const float d = Steps::below(reference, higher), scale = Steps::exp(d);
    weighted = Math::multiply_add(d, sum + held, weighted) * scale;
    sum *= scale;
    held *= scale;
    reference = higher;
  }

  FUSENORM_DEVICE void add(Floats z, int start) {
    const float peak = across_tile<Largest>(z);
    // Each move rounds what was summed before. Moving late, it also shrinks that to a third.
    if (peak - reference > 1) move_to(peak);
    float product = 0;
    z.update([&](float value) {
      const float d = Steps::below(value, reference), e = Steps::exp(d);
      product = Math::multiply_add(e, d, product);
      return e;
    });
    weighted += product;
    const float terms = across_tile<Sum>(z);
    const bool leads = !(peak <= top) && !is_nan(top);  // the first NaN leads for good
    sum += leads ? held : terms;
    held = leads ? terms : held;
    best = leads ? start : best;
    top = leads ? peak : top;
  }
};

template <class Variant, bool kCapped>
FUSENORM_KERNEL(Variant::most_threads)
void forward_kernel(FUSENORM_PARAMETER LossForward problem) {
  let_next_kernel_start();
  const int64_t row = block_yz();
  wait_for_previous_kernel();
  if (row >= problem.extent.rows) return;
  RowSummary found;
  if (!problem.reads_ignored && !problem.selects(problem.label(row))) {
    if (thread_x() == 0) write_results(problem, row, problem.label(row), found);
    return;
  }

  Share share;
  for_each_stretch(0, static_cast<int>(problem.extent.width), [&](int start) {
    share.add(load_z<Variant, kCapped>(problem, tile_at(problem, row, start), found.total), start);
  });
  found.top = across_block<Largest, 0>(share.top);

  int first = nowhere;
  float without_first = 0;
  if (is_top(share.top, found.top) && found.top != -INFINITY) {
    const Tile tile = tile_at(problem, row, share.best);
    float unused = 0;
    Floats z = load_z<Variant, kCapped>(problem, tile, unused);
    z.fill([&](int j, int i) {
      const bool is_first = first == nowhere && is_top(z.at[j][i], found.top);
      first = is_first ? column_of(tile, j, i) : first;
      return is_first ? 0.0F : Steps::exp(Steps::below(z.at[j][i], share.reference));
    });
    without_first = across_tile<Sum>(z);
  }
  const int argmax = reinterpret_bits<int>(across_block<First, 1>(reinterpret_bits<float>(first)));
  const float held = first == argmax && first != nowhere ? without_first : share.held;
  const float rest =
      (share.sum + held) * Steps::exp(Steps::below(share.reference, finite_top(found.top)));
  share.move_to(finite_top(found.top));
  found.rest = across_block<Sum, 2>(rest);
  found.weighted = across_block<Sum, 3>(share.weighted);
  found.total = across_block<Sum, 4>(found.total);
  if (thread_x() != 0) return;

  const int64_t label = problem.label(row);
  found.argmax = argmax == nowhere ? 0 : argmax;
  if (problem.selects(label)) {
    const float logit = logit_at<Variant>(problem, row, label);
    found.chosen = Steps::transformed<kCapped>(problem, logit).value;
  }
  write_results(problem, row, label, found);
}

struct Parts {
  double sums[total_threads];
  int64_t counts[total_threads];
};

FUSENORM_KERNEL(total_threads)
void total_kernel(FUSENORM_PARAMETER LossTotal problem) {
  let_next_kernel_start();
  Parts& parts = shared<Parts>();
  const unsigned thread = thread_x();
  wait_for_previous_kernel();
  LossTotal::Part part = problem.part(thread, total_threads);
  for (unsigned half = total_threads / 2; half > 0; half /= 2) {
    if (thread >= half && thread < 2 * half) {
      parts.sums[thread] = part.sum;
      parts.counts[thread] = part.count;
    }
    sync_block();
    if (thread < half)
      part = {part.sum + parts.sums[thread + half], part.count + parts.counts[thread + half]};
  }
  if (thread == 0) problem.write(part);
}

}  // namespace
}  // namespace loss

void launch_planned(const LossForward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<loss::is_built>(plan, [&]<class Chosen>(Chosen) {
    launch(loss::forward_kernel<typename Chosen::Variant, Chosen::has(loss::capped)>, plan.shape(),
           device, problem);
  });
}

void launch_planned(const LossTotal& problem, const Plan& plan, const DeviceScope& device) {
  launch(loss::total_kernel, plan.shape(), device, problem);
}

}  // namespace fusenorm::cuda
