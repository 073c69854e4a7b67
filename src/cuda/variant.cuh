// The compile-time side of a plan: what each instantiation of a kernel knows.
#pragma once

#include <type_traits>

#include "cuda/hardware.cuh"
#include "cuda/plan.hpp"

namespace fusenorm::cuda {

// `Element` is the type of every row stream, or void where dtypes are read at run time.
template <class Element, int kVectors, bool kRagged = false, bool kStreamed = false,
          bool kUsual = false>
struct Variant {
  static constexpr int vectors = kVectors;
  static constexpr bool uniform = !std::is_void_v<Element>;
  static constexpr bool ragged = kRagged;
  static constexpr bool streamed = kStreamed;
  static constexpr bool usual = kUsual;  // see Plan
  static constexpr int most_threads =
      most_forward_threads(kRagged && (!kUsual || std::is_same_v<Element, Float32>), kStreamed);
  using Type = Element;
  // Uniform variants are bound by instructions as well as bytes, and count in 32 bits.
  using Index = std::conditional_t<uniform, uint32_t, int64_t>;

  // An option that the usual call never has.
  static FUSENORM_DEVICE bool rarely(bool present) { return !usual && present; }

  // Four vectors a thread are for wide rows only, so their offsets are constants.
  static FUSENORM_DEVICE int lanes(const Geometry& geometry) {
    return kVectors == 4 ? warp_lanes : geometry.lanes;
  }

  // Calls `function` with the type of a row stream.
  template <class Function>
  static FUSENORM_DEVICE void with_type(DType dtype, Function function) {
    if constexpr (uniform) {
      function(Element{});
    } else if (dtype == DType::bfloat16) {
      function(BFloat16{});
    } else if (dtype == DType::float32) {
      function(Float32{});
    } else {
      function(Float16{});
    }
  }

  // The same for a weight, which may also be float32: in the usual call with four vectors, which
  // has registers to spare, and in any other with two.
  template <class Function>
  static FUSENORM_DEVICE void with_weight_type(DType dtype, Function function) {
    if constexpr (uniform && usual == (kVectors == 4) && !std::is_same_v<Element, Float32>) {
      if (dtype == DType::float32) return function(Float32{});
    }
    with_type(dtype, function);
  }
};

template <class Function>
void with_flag(bool flag, Function function) {
  if (flag) return function(std::true_type{});
  function(std::false_type{});
}

// Which variants of a kernel exist, besides the mixed and the ragged one.
struct Family {
  bool uniform = false;
  bool usual = false;
  bool four_vectors = false;  // uniform variants with 4 vectors too, for 16-bit types
  bool streamed = false;
};

template <Family kFamily, class Element, bool kUsual = kFamily.usual, class Function>
void with_uniform_variant(const Plan& plan, Function function) {
  if constexpr (kUsual) {
    if (!plan.usual) return with_uniform_variant<kFamily, Element, false>(plan, function);
    if (plan.access == Access::ragged)
      return function(Variant<Element, general_vectors, true, false, true>{});
  }
  if constexpr (kFamily.four_vectors && !std::is_same_v<Element, Float32>) {
    if (plan.vectors == 4) return function(Variant<Element, 4, false, false, kUsual>{});
  }
  function(Variant<Element, general_vectors, false, false, kUsual>{});
}

// Calls `function` with the Variant that a plan names.
template <Family kFamily, class Function>
void with_variant(const Plan& plan, DType dtype, Function function) {
  if constexpr (kFamily.uniform) {
    if (plan.access == Access::uniform || plan.usual) {
      if (dtype == DType::bfloat16) {
        return with_uniform_variant<kFamily, BFloat16>(plan, function);
      }
      if (dtype == DType::float16) {
        return with_uniform_variant<kFamily, Float16>(plan, function);
      }
      return with_uniform_variant<kFamily, Float32>(plan, function);
    }
  }
  with_flag(plan.access == Access::ragged, [&](auto ragged) {
    if constexpr (kFamily.streamed) {
      if (plan.streamed) return function(Variant<void, general_vectors, ragged, true>{});
    }
    function(Variant<void, general_vectors, ragged>{});
  });
}

}  // namespace fusenorm::cuda
