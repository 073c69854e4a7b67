#include "cpu/threads.hpp"

#include <omp.h>

#include <algorithm>
#include <cfenv>
#include <memory>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fusenorm::cpu {
namespace {

constexpr int64_t elements_per_thread = 32768;  // fewer take less time than waking a thread

// The host may have turned on flush-to-zero or another rounding mode, which would change bits.
class StandardArithmetic {
 public:
#ifdef __x86_64__
  StandardArithmetic() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~StandardArithmetic() { _mm_setcsr(saved_); }
#else
  StandardArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardArithmetic() { std::fesetenv(&saved_); }
#endif
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;

 private:
#ifdef __x86_64__
  unsigned saved_;
#else
  std::fenv_t saved_;
#endif
};

struct alignas(64) CacheLine {
  float values[16];
};

}  // namespace

void run_tasks(const std::function<void(const Task&)>& kernel, const Extent& extent, int64_t tasks,
               const Context& context) {
  const int64_t rows = extent.rows;
  const int64_t useful = divide_up(rows * extent.width, elements_per_thread);
  const int64_t allowed = context.threads > 0 ? context.threads : omp_get_max_threads();
  const int threads = static_cast<int>(std::min({allowed, useful, tasks == 0 ? rows : tasks}));
  if (tasks == 0) tasks = threads;

  // The extra line keeps a thread's buffers from all falling into the same cache sets.
  const int64_t pitch = round_up(extent.width, scratch_multiple) + 16;
  const int64_t lines = scratch_rows * pitch / 16;
  // For short rows, the allocator would take longer than the kernel.
  std::array<CacheLine, 272> on_stack;  // one thread's, at a width of 512
  const bool fits = threads * lines <= std::ssize(on_stack);
  const auto on_heap =
      fits ? nullptr : std::make_unique_for_overwrite<CacheLine[]>(threads * lines);
  CacheLine* scratch = fits ? on_stack.data() : on_heap.get();
  const auto run = [&](int64_t index, int thread) {
    const StandardArithmetic arithmetic;
    const auto boundary = [&](int64_t at) {
      return at * (rows / tasks) + std::min(at, rows % tasks);
    };
    auto* memory = reinterpret_cast<float*>(&scratch[thread * lines]);
    kernel({boundary(index), boundary(index + 1), index, memory, pitch});
  };
  // One thread stays clear of OpenMP, whose pool does not survive a fork.
  if (threads == 1) {
    for (int64_t index = 0; index < tasks; ++index) run(index, 0);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t index = 0; index < tasks; ++index) run(index, omp_get_thread_num());
}

void finish(const ColumnSums& sums, int64_t width) {
  const StandardArithmetic arithmetic;
  for (const ColumnSum* sum : {&sums.weight, &sums.bias}) {
    if (sum->total)
      active_kernel<Totals>()({{.rows = sums.totals, .width = width}, *sum, sums},
                              {.end_row = sums.totals});
  }
}

}  // namespace fusenorm::cpu
