// Copies between the C structs and the C++ ones. What comes from C is checked first.
#pragma once

#include <algorithm>
#include <cstring>
#include <fusenorm/fusenorm.hpp>
#include <string>
#include <utility>
#include <vector>

#include "c/fields.hpp"

namespace fusenorm::c {

template <class C>
concept Sized = requires(C c) { c.size; };

// How many values each enumeration has.
constexpr int count_of(Device) { return FUSENORM_CUDA + 1; }
constexpr int count_of(DType) { return FUSENORM_UINT8 + 1; }
constexpr int count_of(ScaleLayout) { return FUSENORM_LAYOUT_MX + 1; }
constexpr int count_of(Format) { return FUSENORM_FORMAT_MXFP4_EVEN + 1; }
constexpr int count_of(FourBitKind) { return FUSENORM_FOUR_BIT_FP4 + 1; }
constexpr int count_of(Norm) { return FUSENORM_NORM_L2 + 1; }
constexpr int count_of(Activation) { return FUSENORM_RELU_SQUARED + 1; }

[[noreturn]] inline void refuse(const char* name, const std::string& expected) {
  throw std::invalid_argument(std::string(name) + ": expected " + expected);
}

// Bytes that a later release has given a meaning to, which this one must not ignore.
inline void require_zeros(const char* name, const void* start, std::size_t bytes) {
  const auto* first = static_cast<const char*>(start);
  if (std::all_of(first, first + bytes, [](char byte) { return byte == 0; })) return;
  refuse(name, "zeros in the fields that this release of fusenorm lacks");
}

// Zeros are not the defaults, and a flag's zero cannot be told from one that the caller chose. So a
// struct with other defaults must show that its `_init` filled it: by a field for that purpose, or
// else by a factor that is of no use at zero. The core itself refuses a `min_amax` of zero.
template <class C>
void check_initialised(const C& c, const char* name) {
  const auto require = [name](bool is_set, const std::string& field) {
    if (!is_set)
      refuse(name, "a struct that its _init function filled, got one whose " + field + " is 0");
  };
  if constexpr (requires { c.initialised; }) require(c.initialised != 0, "`initialised`");
  if constexpr (requires { c.out_scale; }) require(c.out_scale != 0, "out_scale");
  if constexpr (requires { c.alpha; }) require(c.alpha != 0, "alpha");
  if constexpr (requires { c.logit_scale; }) require(c.logit_scale != 0, "logit_scale");
}

// A struct's size in the first release. Programs that were built then still pass that much.
template <class C>
constexpr std::size_t first_size = sizeof(C);
template <>
inline constexpr std::size_t first_size<fusenorm_rope_inputs> =
    offsetof(fusenorm_rope_inputs, positions);

template <class C>
void check_extent(const C& c, const char* name) {
  if constexpr (Sized<C>) {
    if (c.size < first_size<C>)
      refuse(name, "a size of at least " + std::to_string(first_size<C>) +
                       ", as its _init function sets, got " + std::to_string(c.size));
    if (c.size > sizeof(C)) require_zeros(name, &c + 1, c.size - sizeof(C));
  } else if constexpr (requires { c.reserved; }) {
    require_zeros(name, c.reserved, sizeof c.reserved);
  } else if constexpr (requires { c.rank; }) {
    if (c.rank < 0 || c.rank > max_rank)
      refuse(name, "a rank from 0 to 8, got " + std::to_string(c.rank));
  }
}

template <class C, class Cpp>
void from_c(const C& c, Cpp& cpp, const char* name) {
  if constexpr (std::is_enum_v<Cpp>) {
    if (c < 0 || c >= count_of(Cpp{}))
      refuse(name, "one of its constants, got " + std::to_string(c));
    cpp = static_cast<Cpp>(c);
  } else if constexpr (std::same_as<Cpp, std::optional<DType>>) {
    if (c != FUSENORM_DEFAULT_DTYPE) from_c(c, cpp.emplace(), name);
  } else if constexpr (std::same_as<C, fusenorm_optional>) {
    if (c.present != 0) cpp = c.value;
  } else if constexpr (std::is_array_v<C>) {
    std::ranges::copy(c, cpp.begin());
  } else if constexpr (std::is_class_v<C>) {
    check_extent(c, name);
    check_initialised(c, name);
    for_each_field(c, cpp,
                   [](auto& from, auto& to, const char* field) { from_c(from, to, field); });
  } else {
    if constexpr (std::same_as<Cpp, int>) {
      if (!std::in_range<int>(c)) refuse(name, "32 bits, got " + std::to_string(c));
    }
    cpp = static_cast<Cpp>(c);
  }
}

template <class C, class Cpp>
void to_c(C& c, const Cpp& cpp) {
  if constexpr (std::same_as<Cpp, std::optional<DType>>) {
    c = cpp ? static_cast<C>(*cpp) : C{FUSENORM_DEFAULT_DTYPE};
  } else if constexpr (std::same_as<C, fusenorm_optional>) {
    c = {cpp.has_value(), cpp.value_or(0.0F)};
  } else if constexpr (std::is_array_v<C>) {
    std::ranges::copy(cpp, c);
  } else if constexpr (std::is_class_v<C>) {
    if constexpr (Sized<C>) c.size = sizeof(C);
    if constexpr (requires { c.initialised; }) c.initialised = 1;
    for_each_field(c, cpp, [](auto& to, auto& from, const char* /*field*/) { to_c(to, from); });
  } else if constexpr (std::is_pointer_v<C>) {
    c = const_cast<C>(cpp);
  } else {
    c = static_cast<C>(cpp);
  }
}

template <class Cpp, class C>
Cpp read(const C* c, const char* name) {
  if (c == nullptr) refuse(name, "a pointer, got null");
  Cpp cpp{};
  if constexpr (first_size<C> < sizeof(C)) {
    if (c->size < sizeof(C)) {  // the fields that it lacks are zeros
      C whole{.size = c->size};
      std::memcpy(&whole, c, c->size);
      from_c(whole, cpp, name);
      return cpp;
    }
  }
  from_c(*c, cpp, name);
  return cpp;
}

template <class Cpp, class C>
std::vector<Cpp> read_all(const C* array, std::size_t count, const char* name) {
  if (array == nullptr && count != 0) refuse(name, "a pointer, got null");
  std::vector<Cpp> all;
  for (const C& c : std::span(array, count)) all.push_back(read<Cpp>(&c, name));
  return all;
}

// The defaults are the C++ struct's. The caller's struct may be shorter than ours, or longer.
template <class Cpp, class C>
void fill(C* target, std::size_t size) {
  if (target == nullptr) return;
  C defaults;
  std::memset(&defaults, 0, sizeof defaults);
  to_c(defaults, Cpp{});
  if constexpr (Sized<C>) defaults.size = size;
  std::memset(target, 0, size);
  std::memcpy(target, &defaults, std::min(size, sizeof defaults));
}

}  // namespace fusenorm::c
