// Names one instantiation of a kernel. A plan makes the choice, and a launcher only looks it up.
#pragma once

#include "core/scales.hpp"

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

// What a kernel that quantises writes. `other` is any of the last four, told apart at run time.
enum class Codes : uint8_t { fp8, other, int8_rows, int8_groups, nvfp4, mxfp4 };

inline Codes codes_of(const Scales& scales) {
  if (scales.format == Format::fp8) return Codes::fp8;
  if (scales.format == Format::int8) return scales.per_row ? Codes::int8_rows : Codes::int8_groups;
  return scales.format == Format::nvfp4 ? Codes::nvfp4 : Codes::mxfp4;
}

struct Choice {
  static constexpr unsigned option_bits = 6;

  Element element = Element::any;
  int vectors = general_vectors;
  Form form = Form::any;
  bool ragged = false;    // any width, alignment and column stride, an element at a time
  bool streamed = false;  // the row does not fit its team's registers: each pass reads it again
  unsigned options = 0;   // the kernel's own, which its operation's plan.hpp names
  Codes codes = Codes::fp8;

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

// Whether a kernel that is built for FP8 is also built for these codes. The usual RMSNorm in 16
// bits has one for each, since instructions bound it. FP4 from float16 would spill there.
constexpr bool has_codes(Choice choice) {
  if (choice.codes == Codes::other) return is_general(choice, choice.options);
  const bool served = choice.element == Element::bfloat16 ||
                      (choice.element == Element::float16 && choice.codes < Codes::nvfp4);
  return choice.codes == Codes::fp8 || (choice.form == Form::rms && choice.vectors == 4 && served);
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
