// What a device has to provide. Problems arrive checked.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

class Backend {
 public:
  virtual ~Backend() = default;

  // This is called only with at least one element.
  virtual void run(AnyProblem problem, const Context& context) const = 0;

  // Adds up the partial rows; with none, it writes zeros.
  virtual void finish(const ColumnSums& sums, int64_t width, const Context& context) const = 0;

  // This sets the order of the sums over rows, so it may depend on the shape alone.
  [[nodiscard]] virtual int64_t partial_rows(int64_t rows, int64_t width) const = 0;
};

const Backend& cpu_backend();
const Backend& cuda_backend();  // throws DeviceError in a build without CUDA

inline const Backend& backend_for(Device device) {
  return device == Device::cuda ? cuda_backend() : cpu_backend();
}

}  // namespace fusenorm
