// The compile-time side of a plan: what each instantiation of a kernel knows.
#pragma once

#include <type_traits>

#include "cuda/hardware.cuh"
#include "cuda/plan.hpp"

namespace fusenorm::cuda {

// `Element` is the type of every row stream, or void where dtypes are read at run time.
template <class Element, int kVectors, Form kForm = Form::any, bool kRagged = false,
          bool kStreamed = false>
struct Variant {
  static constexpr int vectors = kVectors;
  static constexpr int leaves = kVectors == 3 ? 4 : kVectors;  // of the tree that sums them
  static constexpr Form form = kForm;
  static constexpr bool usual = kForm != Form::any;
  static constexpr bool uniform = !std::is_void_v<Element>;
  static constexpr bool ragged = kRagged;
  static constexpr bool streamed = kStreamed;
  static constexpr bool small_batch = false;
  static constexpr int most_threads =
      most_forward_threads(kRagged && (!usual || std::is_same_v<Element, Float32>), kStreamed);
  static constexpr int element_size = std::is_same_v<Element, Float32> ? 4 : 2;  // if uniform
  using Type = Element;
  // Uniform variants are bound by instructions as well as bytes, and count in 32 bits.
  using Index = std::conditional_t<uniform, uint32_t, int64_t>;

  // An option that a usual call never has.
  static FUSENORM_DEVICE bool rarely(bool present) { return !usual && present; }

  static FUSENORM_DEVICE bool centres(const NormProblem& problem) {
    return kForm == Form::layer || rarely(problem.centred);
  }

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

  // The same for a weight, which may also be float32 where the registers have room.
  template <class Function>
  static FUSENORM_DEVICE void with_weight_type(DType dtype, Function function) {
    if constexpr (uniform && takes_wide_weight(kForm, kVectors) &&
                  !std::is_same_v<Element, Float32>) {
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
  Form last_form = Form::any;  // and those before it
  int streams = 0;             // see `is_built`
  bool streamed = false;
};

template <Family kFamily, class Element, Form kForm = kFamily.last_form, class Function>
void with_uniform_variant(const Plan& plan, Function function) {
  if constexpr (kForm != Form::any) {
    constexpr Form next = kForm == Form::layer ? Form::rms : Form::any;
    if (plan.form != kForm) return with_uniform_variant<kFamily, Element, next>(plan, function);
    if (plan.access == Access::ragged)
      return function(Variant<Element, general_vectors, kForm, true>{});
  }
  constexpr int size = sizeof(typename Element::Storage);
  if constexpr (is_built(3, kFamily.streams, size)) {
    if (plan.vectors == 3) return function(Variant<Element, 3, kForm>{});
  }
  if constexpr (is_built(4, kFamily.streams, size)) {
    if (plan.vectors == 4) return function(Variant<Element, 4, kForm>{});
  }
  function(Variant<Element, general_vectors, kForm>{});
}

// Calls `function` with the Variant that a plan names.
template <Family kFamily, class Function>
void with_variant(const Plan& plan, DType dtype, Function function) {
  if constexpr (kFamily.uniform) {
    if (plan.access == Access::uniform || plan.form != Form::any) {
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
      if (plan.streamed) return function(Variant<void, general_vectors, Form::any, ragged, true>{});
    }
    function(Variant<void, general_vectors, Form::any, ragged>{});
  });
}

}  // namespace fusenorm::cuda
