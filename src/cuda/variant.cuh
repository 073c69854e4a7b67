// The compile-time side of a plan: what each instantiation of a kernel knows.
#pragma once

#include <array>
#include <bit>
#include <stdexcept>
#include <tuple>
#include <type_traits>
#include <utility>

#include "cuda/hardware.cuh"
#include "cuda/plan.hpp"

namespace fusenorm::cuda {

// Of the tree that sums a thread's vectors.
template <int kVectors>
inline constexpr int leaves_for = std::bit_ceil(unsigned{kVectors});

// `Known` is the type of every row stream, or void where dtypes are read at run time.
template <class Known, int kVectors, Form kForm = Form::any, bool kRagged = false,
          bool kStreamed = false, Codes kCodes = Codes::fp8>
struct Variant {
  static constexpr int vectors = kVectors;
  static constexpr int leaves = leaves_for<kVectors>;
  static constexpr Form form = kForm;
  static constexpr bool usual = kForm != Form::any;
  static constexpr bool uniform = !std::is_void_v<Known>;
  static constexpr bool ragged = kRagged;
  static constexpr bool streamed = kStreamed;
  static constexpr bool small_batch = false;
  static constexpr bool lean = false;
  // Unless 0, the geometry's lanes, which makes offsets constants. Four vectors are for wide rows.
  static constexpr int team_lanes = kVectors == 4 ? warp_lanes : 0;
  static constexpr Codes codes = kCodes;
  static constexpr int most_threads =
      most_forward_threads(kRagged && (!usual || std::is_same_v<Known, Float32>), kStreamed);
  static constexpr int element_size = std::is_same_v<Known, Float32> ? 4 : 2;  // if uniform
  using Type = Known;
  // Uniform variants are bound by instructions as well as bytes, and count in 32 bits.
  using Index = std::conditional_t<uniform, uint32_t, int64_t>;

  // An option that a usual call never has.
  static FUSENORM_DEVICE bool rarely(bool present) { return !usual && present; }

  static FUSENORM_DEVICE bool centres(const NormProblem& problem) {
    return kForm == Form::layer || rarely(problem.centred);
  }

  // Calls `function` with the type of a row stream.
  template <class Function>
  static FUSENORM_DEVICE void with_type(DType dtype, Function function) {
    if constexpr (uniform) {
      function(Known{});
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
                  !std::is_same_v<Known, Float32>) {
      if (dtype == DType::float32) return function(Float32{});
    }
    with_type(dtype, function);
  }
};

template <Choice kChoice>
using VariantOf =
    Variant<std::tuple_element_t<static_cast<int>(kChoice.element),
                                 std::tuple<Float32, Float16, BFloat16, void>>,
            kChoice.vectors, kChoice.form, kChoice.ragged, kChoice.streamed, kChoice.codes>;

// Without its options, a choice is a number of these digits: element, vectors, form, ragged and
// streamed. Decoding one for each set of options too would pass Clang's limit on constant steps.
inline constexpr unsigned choice_count = 4 * 5 * 3 * 2 * 2;

constexpr Choice choice_number(unsigned number) {
  const auto digit = [&](unsigned base) { return std::exchange(number, number / base) % base; };
  return {static_cast<Element>(digit(4)), static_cast<int>(digit(5)) + 1,
          static_cast<Form>(digit(3)), digit(2) != 0, digit(2) != 0};
}

struct Built {
  std::array<Choice, 192> choices;
  std::size_t count = 0;
};

using Test = bool (*)(Choice);

// For `with_choice`: which of a kernel's choices quantise.
constexpr bool never(Choice /*choice*/) { return false; }
constexpr bool always(Choice /*choice*/) { return true; }
template <unsigned kOption>
constexpr bool having(Choice choice) {
  return choice.has(kOption);
}

constexpr Built built_choices(Test is_built, Test quantizes) {
  Built built;
  for (unsigned number = 0; number < choice_count; ++number) {
    for (Choice choice = choice_number(number); choice.options >> Choice::option_bits == 0;
         ++choice.options) {
      if (!is_built(choice)) continue;
      built.choices.at(built.count++) = choice;
      for (const Codes codes :
           {Codes::other, Codes::int8_rows, Codes::int8_groups, Codes::nvfp4, Codes::mxfp4}) {
        Choice other = choice;
        other.codes = codes;
        if (quantizes(other) && has_codes(other)) built.choices.at(built.count++) = other;
      }
    }
  }
  return built;
}

template <Test kIsBuilt, Test kQuantizes>
inline constexpr Built built = built_choices(kIsBuilt, kQuantizes);

template <Choice kChoice>
struct Chosen {
  using Variant = VariantOf<kChoice>;
  static constexpr Choice choice = kChoice;
  static constexpr unsigned options = kChoice.options;
  static constexpr bool has(unsigned option) { return kChoice.has(option); }
};

// Instantiates `function` for each choice that is built, and calls it with the plan's.
template <const Built& kBuilt, class Function, std::size_t... kIndex>
bool look_up(const Choice& choice, Function function, std::index_sequence<kIndex...>) {
  return (
      (choice == kBuilt.choices[kIndex] && (function(Chosen<kBuilt.choices[kIndex]>{}), true)) ||
      ...);
}

template <Test kIsBuilt, Test kQuantizes = never, class Function>
void with_choice(const Plan& plan, Function function) {
  constexpr std::size_t count = built<kIsBuilt, kQuantizes>.count;
  if (!look_up<built<kIsBuilt, kQuantizes>>(plan.choice, function,
                                            std::make_index_sequence<count>{}))
    throw std::logic_error("fusenorm planned a kernel that is not built");
}

}  // namespace fusenorm::cuda
