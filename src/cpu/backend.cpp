// Cuts a problem into runs of rows and gives them to threads.
#include "core/backend.hpp"

#include <omp.h>

#include <algorithm>
#include <cfenv>
#include <memory>

#include "cpu/kernels.hpp"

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

// `tasks` is the number of runs, or 0 for one a thread.
template <class Problem>
void run_tasks(Kernel<Problem> kernel, const Problem& problem, const Context& context,
               int64_t tasks = 0) {
  const int64_t rows = problem.extent.rows;
  const int64_t useful = divide_up(rows * problem.extent.width, elements_per_thread);
  const int64_t allowed = context.threads > 0 ? context.threads : omp_get_max_threads();
  const int threads = static_cast<int>(std::min({allowed, useful, tasks == 0 ? rows : tasks}));
  if (tasks == 0) tasks = threads;

  // The extra line keeps a thread's buffers from all falling into the same cache sets.
  const int64_t pitch = round_up(problem.extent.width, scratch_multiple) + 16;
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
  void run(const NormForward& problem, const Context& context) const override {
    run_tasks(active_kernels().norm_forward, problem, context);
  }
  void run(const NormBackward& problem, const Context& context) const override {
    run_tasks(active_kernels().norm_backward, problem, context, tasks_for(problem.sums));
  }
  void run(const ActivationForward& problem, const Context& context) const override {
    run_tasks(active_kernels().activation_forward, problem, context);
  }
  void run(const ActivationBackward& problem, const Context& context) const override {
    run_tasks(active_kernels().activation_backward, problem, context, tasks_for(problem.sums));
  }
  void run(const Dequantize& problem, const Context& context) const override {
    run_tasks(active_kernels().dequantize, problem, context);
  }
  void run(const TileCast& problem, const Context& context) const override {
    run_tasks(active_kernels().tile_cast, problem, context);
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

 private:
  static int64_t tasks_for(const ColumnSums& sums) {
    return sums.weight.total || sums.bias.total ? sums.partial_rows : 0;
  }
};

}  // namespace
}  // namespace cpu

const Backend& cpu_backend() {
  static const cpu::CpuBackend backend;
  return backend;
}

}  // namespace fusenorm
