// Cuts a problem into runs of rows and gives them to threads.
#include "core/backend.hpp"

#include <omp.h>

#include <algorithm>
#include <cfenv>
#include <memory>

#include "cpu/kernels.hpp"
#include "cpu/pages.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fusenorm {
namespace cpu {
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

// The number of runs of rows, or 0 for one a thread.
template <class Problem>
int64_t tasks_for(const Problem& problem) {
  if constexpr (requires { problem.sums; }) {
    if (problem.sums.weight.total || problem.sums.bias.total) return problem.sums.partial_rows;
  }
  return 0;
}

void run_tasks(const AnyProblem& problem, const Extent& extent, int64_t tasks,
               const Context& context) {
  const auto kernel = active_kernels().run;
  const int64_t rows = extent.rows;
  const int64_t useful = divide_up(rows * extent.width, elements_per_thread);
  const int64_t allowed = context.threads > 0 ? context.threads : omp_get_max_threads();
  const int threads = static_cast<int>(std::min({allowed, useful, tasks == 0 ? rows : tasks}));
  if (tasks == 0) tasks = threads;

  // The extra line keeps a thread's buffers from all falling into the same cache sets.
  const int64_t pitch = round_up(extent.width, scratch_multiple) + 16;
  const int64_t lines = scratch_rows * pitch / 16;
  const auto scratch = std::make_unique_for_overwrite<CacheLine[]>(threads * lines);
  const auto run = [&](int64_t index, int thread) {
    const StandardArithmetic arithmetic;
    const auto boundary = [&](int64_t at) {
      return at * (rows / tasks) + std::min(at, rows % tasks);
    };
    auto* memory = reinterpret_cast<float*>(&scratch[thread * lines]);
    kernel(problem, {boundary(index), boundary(index + 1), index, memory, pitch});
  };
  // One thread stays clear of OpenMP, whose pool does not survive a fork.
  if (threads == 1) {
    for (int64_t index = 0; index < tasks; ++index) run(index, 0);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t index = 0; index < tasks; ++index) run(index, omp_get_thread_num());
}

class CpuBackend final : public Backend {
 public:
  void run(AnyProblem problem, const Context& context) const override {
    std::visit(
        [&](const auto* known) {
          ask_for_huge_pages(*known);
          run_tasks(problem, known->extent, tasks_for(*known), context);
        },
        problem);
  }
  void finish(const ColumnSums& sums, int64_t width, const Context& /*context*/) const override {
    const StandardArithmetic arithmetic;
    for (const ColumnSum* sum : {&sums.weight, &sums.bias}) {
      if (sum->total) active_kernels().column_sum(*sum, sums, width);
    }
  }
  // Enough runs to occupy a large machine, but long enough that their partial rows cost little.
  [[nodiscard]] int64_t partial_rows(int64_t rows, int64_t /*width*/) const override {
    return std::min<int64_t>(divide_up<int64_t>(rows, 32), 128);
  }
};

}  // namespace
}  // namespace cpu

const Backend& cpu_backend() {
  static const cpu::CpuBackend backend;
  return backend;
}

}  // namespace fusenorm
