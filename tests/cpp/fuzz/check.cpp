// A libFuzzer target: any call is refused or correct. It reaches C++ through the C interface.
//
// All views lie in one small arena, so they often overlap. A refused call must leave the arena as
// it was. Any other must change nothing but its outputs, and give them the bits that the same call
// gives on dense copies that lie apart; the other tests hold those against the references.
#include <cstdio>

#include "call.hpp"

namespace fusenorm {
namespace {

void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "fuzz: %s\n", fault);
  std::abort();
}

bool is_nan(DType dtype, const char* bytes) {
  if (dtype >= DType::int32) return false;
  uint32_t code = 0;
  std::memcpy(&code, bytes, size_of(dtype));
  if (dtype == DType::float16) return (code & 0x7FFF) > 0x7C00;
  if (dtype == DType::bfloat16) code <<= 16;
  return size_of(dtype) > 1 && (code & magnitude_mask) > infinity_bits;
}

bool runs(Call& call) {
  try {
    run_any(call);
    return true;
  } catch (const std::invalid_argument&) {
  } catch (const OutOfBounds&) {
  }
  return false;
}

// Bytes that are moderate numbers in every dtype, with an infinity or a NaN here and there.
std::vector<char> starting_arena() {
  std::vector<char> bytes(arena_bytes);
  uint32_t state = 1;
  for (int64_t at = 0; at < arena_bytes; ++at) {
    state = state * 1664525 + 1013904223;
    bytes[at] = static_cast<char>(at % 2 == 0      ? state >> 24
                                  : at % 9001 == 1 ? 0x7F
                                                   : (state >> 24 & 0x83) | 0x3C);
  }
  return bytes;
}

void check(const uint8_t* data, std::size_t size) {
  static std::vector<char> before = starting_arena();
  std::vector<char> arena = before;
  Call call(data, size, arena.data(), false);
  if (runs(call)) {
    Call on_copies(data, size, before.data(), true);
    require(runs(on_copies), "a call was taken, but refused on dense copies");
    for (std::size_t index = 0; index < call.outputs.size(); ++index) {
      const View& view = call.outputs[index];
      const auto* expected = static_cast<const char*>(on_copies.outputs[index].data);
      const int bytes = size_of(view.dtype);
      for_each_offset(view, [&](int64_t offset) {
        char* got = static_cast<char*>(view.data) + offset;
        require(std::memcmp(got, expected, bytes) == 0 ||
                    (is_nan(view.dtype, got) && is_nan(view.dtype, expected)),
                "a result differs from that on dense copies");
        std::memcpy(got, &before[got - arena.data()], bytes);
        expected += bytes;
      });
    }
  }
  require(arena == before, "memory outside the outputs changed");
}

}  // namespace
}  // namespace fusenorm

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size) {
  fusenorm::check(data, size);
  return 0;
}
