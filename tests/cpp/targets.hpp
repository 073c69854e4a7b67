// The places where a kernel test runs.
#pragma once

#include <gtest/gtest.h>

#include <fusenorm/fusenorm.hpp>
#include <memory>
#include <string>
#include <vector>

namespace fusenorm::testing {

struct Target {
  std::string name;
  Device device = Device::cpu;

  // The seeds to try, out of a suite's usual number.
  [[nodiscard]] std::vector<unsigned> seeds(unsigned count) const;
  // False if this machine lacks it.
  [[nodiscard]] bool activate() const;
  [[nodiscard]] std::shared_ptr<char> upload(const std::vector<char>& bytes) const;
  [[nodiscard]] std::vector<char> download(const char* memory, std::size_t bytes) const;
};

inline std::ostream& operator<<(std::ostream& out, const Target& target) {
  return out << target.name;
}

std::vector<Target> targets();

class OnTarget : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    if (!GetParam().activate()) GTEST_SKIP() << "this machine has no " << GetParam().name;
  }
};

}  // namespace fusenorm::testing

#define FUSENORM_ON_EVERY_TARGET(suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::ValuesIn(::fusenorm::testing::targets()), \
                           ::testing::PrintToStringParamName())
