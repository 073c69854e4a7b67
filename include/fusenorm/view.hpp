// Non-owning strided views of the caller's memory.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

namespace fusenorm {

enum class DType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  float8_e4m3,
  float8_e5m2,
  int32,
  int64,
  int8,
  float4_e2m1x2,  // one element is two values, the even column in the low bits
  uint8,
};

inline constexpr int max_rank = 8;

// A tensor whose last dimension is a row. Strides count elements and may not be negative.
// A default-constructed view stands for an absent argument.
template <class Pointer>
struct BasicView {
  Pointer data = nullptr;
  DType dtype = DType::float32;
  int rank = 0;
  std::array<std::int64_t, max_rank> shape{};
  std::array<std::int64_t, max_rank> strides{};

  [[nodiscard]] bool present() const { return rank != 0; }

  // A View converts to a ConstView, as the pointers do.
  template <std::same_as<const void*> Other>
  operator BasicView<Other>() const {
    return {data, dtype, rank, shape, strides};
  }
};

using View = BasicView<void*>;
using ConstView = BasicView<const void*>;

// A row-major view without gaps. The shape is a list in braces, or any container of integers.
template <class Shape = std::initializer_list<std::int64_t>>
ConstView dense(const void* data, DType dtype, const Shape& shape) {
  if (std::size(shape) < 1 || std::size(shape) > max_rank) {
    throw std::invalid_argument("shape: expected 1 to 8 dimensions");
  }
  ConstView view{data, dtype};
  for (const std::integral auto size : shape)
    view.shape[view.rank++] = static_cast<std::int64_t>(size);
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= view.shape[axis--])
    view.strides[axis] = stride;
  return view;
}

template <class Shape = std::initializer_list<std::int64_t>>
View dense(void* data, DType dtype, const Shape& shape) {
  const ConstView view = dense(static_cast<const void*>(data), dtype, shape);
  return {data, dtype, view.rank, view.shape, view.strides};
}

}  // namespace fusenorm
