// Chooses among the builds of the kernels at run time.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <optional>
#include <string>

#include "cpu/kernels.hpp"

namespace fusenorm {
namespace cpu {
namespace {

constexpr std::array<std::string_view, 3> names{"baseline", "avx2", "avx512"};

// A processor that has one also has those before it.
InstructionSet best() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return InstructionSet::avx512;
  }
  // Every processor with AVX2 also has F16C.
  if (__builtin_cpu_supports("avx2")) return InstructionSet::avx2;
#endif
  return InstructionSet::baseline;
}

std::optional<InstructionSet> find(std::string_view name) {
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) return {};
  return static_cast<InstructionSet>(found - names.begin());
}

InstructionSet choose() {
  const char* variable = std::getenv("FUSENORM_CPU_ISA");
  const std::string name = variable == nullptr ? "" : variable;
  if (name.empty()) return best();
  if (const auto named = find(name)) return std::min(*named, best());
  throw std::invalid_argument("FUSENORM_CPU_ISA: expected baseline, avx2 or avx512, got " + name);
}

std::atomic<InstructionSet>& active() {
  static std::atomic<InstructionSet> chosen{choose()};
  return chosen;
}

}  // namespace

InstructionSet active_instruction_set() { return active().load(); }

bool use_instruction_set(std::string_view name) {
  const auto named = find(name);
  if (!named || *named > best()) return false;
  active().store(*named);
  return true;
}

}  // namespace cpu

std::string_view cpu_instruction_set() {
  return cpu::names.at(static_cast<std::size_t>(cpu::active_instruction_set()));
}

}  // namespace fusenorm
