// Chooses among the builds of the kernels at run time.
#include <atomic>
#include <cstdlib>
#include <string>
#include <vector>

#include "cpu/kernels.hpp"

namespace fusenorm {
namespace cpu {
namespace {

// The best one last.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> found{&baseline::kernels};
#ifdef __x86_64__
  // Every processor with AVX2 also has F16C.
  if (__builtin_cpu_supports("avx2")) found.push_back(&avx2::kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512::kernels);
  }
#endif
  return found;
}

const Kernels* find(std::string_view name) {
  for (const Kernels* kernels : supported()) {
    if (name == kernels->instruction_set) return kernels;
  }
  return nullptr;
}

const Kernels* choose() {
  const char* variable = std::getenv("FUSENORM_CPU_ISA");
  const std::string name = variable == nullptr ? "" : variable;
  if (const Kernels* named = find(name)) return named;
  if (!name.empty() && name != "avx2" && name != "avx512") {
    throw std::invalid_argument("FUSENORM_CPU_ISA: expected baseline, avx2 or avx512, got " + name);
  }
  return supported().back();
}

std::atomic<const Kernels*>& active() {
  static std::atomic<const Kernels*> kernels{choose()};
  return kernels;
}

}  // namespace

const Kernels& active_kernels() { return *active().load(); }

bool use_instruction_set(std::string_view name) {
  const Kernels* kernels = find(name);
  if (kernels != nullptr) active().store(kernels);
  return kernels != nullptr;
}

}  // namespace cpu

std::string_view cpu_instruction_set() { return cpu::active_kernels().instruction_set; }

}  // namespace fusenorm
