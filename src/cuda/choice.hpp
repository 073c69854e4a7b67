// Names one instantiation of a kernel. A plan makes the choice, and a launcher only looks it up.
#pragma once

#include "core/formats.hpp"

namespace fusenorm::cuda {

inline constexpr int general_vectors = 2;  // a thread's, in all but some forward kernels

// The type of every row stream, or `any` where dtypes are read at run time.
enum class Element : uint8_t { float32, float16, bfloat16, any };

inline Element element_of(DType dtype) { return static_cast<Element>(dtype); }

// The usual calls: one dtype, one row stride, a weight and no rarer option. Testing for those
// options at run time takes more instructions than a thread's arithmetic does.
enum class Form : uint8_t {
  any,
  rms,
  layer,  // without a residual, whose bytes would hide the instructions
};

struct Choice {
  static constexpr unsigned option_bits = 4;

  Element element = Element::any;
  int vectors = general_vectors;
  Form form = Form::any;
  bool ragged = false;        // any width, alignment and column stride, an element at a time
  bool streamed = false;      // the row does not fit its team's registers: each pass reads it again
  unsigned options = 0;       // the kernel's own, which its operation's plan.hpp names
  bool other_format = false;  // it quantises, but not to FP8

  bool operator==(const Choice&) const = default;

  [[nodiscard]] constexpr bool has(unsigned option) const { return (options & option) != 0; }
  [[nodiscard]] constexpr bool is_typed() const { return element != Element::any; }
  [[nodiscard]] constexpr int element_size() const { return element == Element::float32 ? 4 : 2; }

  constexpr void set(unsigned option, bool wanted) { options |= wanted ? option : 0; }
};

// What most kernels are built for: each dtype with whole vectors, and any other call untyped.
constexpr bool is_general(Choice choice, unsigned options = 0) {
  return choice.vectors == general_vectors && choice.form == Form::any &&
         (choice.options & ~options) == 0 &&
         !(choice.is_typed() && (choice.ragged || choice.streamed));
}

// Whether a typed forward kernel that loads one or two row streams at once can have this many
// vectors a thread. With no count of streams it has the general number only.
constexpr bool has_room_for(int vectors, int streams, int element_size) {
  return vectors == general_vectors || (streams == 1 && vectors > general_vectors) ||
         (streams == 2 && vectors == 4 && element_size == 2);
}

// Whether a uniform kernel also takes a float32 weight. A usual one with two vectors has no room,
// since it loads its weight early; nor has any other with four.
FUSENORM_INLINE constexpr bool takes_wide_weight(Form form, int vectors) {
  return form == Form::any ? vectors < 4 : vectors > 2;
}

}  // namespace fusenorm::cuda
