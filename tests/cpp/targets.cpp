#include "targets.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "cpu/kernels.hpp"

#ifdef FUSENORM_EMULATED
#include "fibers.hpp"
#endif
#ifdef FUSENORM_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace fusenorm::testing {

std::vector<Target> targets() {
#ifdef FUSENORM_EMULATED
  return {{"hopper", Device::cuda}, {"ampere", Device::cuda}};
#elif defined(FUSENORM_THROUGH_C)
  return {{"cpu"}};
#else
  return {{"baseline"}, {"avx2"}, {"avx512"}, {"gpu", Device::cuda}};
#endif
}

std::vector<unsigned> Target::seeds(unsigned count) const {
  // The emulator is slow, so its two cards share the work. Sanitizers ask for a part of it.
  const char* variable = std::getenv("FUSENORM_TEST_PERCENT");
  const unsigned percent = variable == nullptr ? 100 : std::stoul(variable);
  const unsigned share = name == "hopper" ? count / 2 : name == "ampere" ? count / 4 : count;
  std::vector<unsigned> chosen(std::max(share * percent / 100, 1U));
  std::iota(chosen.begin(), chosen.end(), name == "ampere" ? count / 2 : 0);
  return chosen;
}

bool Target::activate() const {
#ifdef FUSENORM_THROUGH_C
  return true;
#else
  if (device == Device::cpu) return cpu::use_instruction_set(name);
#ifdef FUSENORM_EMULATED
  emulator::gpu().hopper = name == "hopper";
  emulator::gpu().largest_cluster = name == "hopper" ? 8 : 1;
#endif
  return cuda_can_run(0);
#endif
}

std::shared_ptr<char> Target::upload(const std::vector<char>& bytes) const {
#ifdef FUSENORM_WITH_CUDA
  if (device == Device::cuda) {
    void* memory = nullptr;
    EXPECT_EQ(cudaMalloc(&memory, bytes.size()), cudaSuccess);
    EXPECT_EQ(cudaMemcpy(memory, bytes.data(), bytes.size(), cudaMemcpyHostToDevice), cudaSuccess);
    return {static_cast<char*>(memory), cudaFree};
  }
#endif
  std::shared_ptr<char> memory(new char[bytes.size()], std::default_delete<char[]>());
  std::ranges::copy(bytes, memory.get());
  return memory;
}

std::vector<char> Target::download(const char* memory, std::size_t bytes) const {
#ifdef FUSENORM_WITH_CUDA
  if (device == Device::cuda) {
    std::vector<char> copy(bytes);
    EXPECT_EQ(cudaMemcpy(copy.data(), memory, bytes, cudaMemcpyDeviceToHost), cudaSuccess);
    return copy;
  }
#endif
  return {memory, memory + bytes};
}

}  // namespace fusenorm::testing
