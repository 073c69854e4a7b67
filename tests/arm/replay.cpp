// Makes one call, for a test that runs on another machine: replay FUNCTION FIELD=NUMBERS...
// The memory comes on standard input and leaves on standard output. A pointer is an offset into it.
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>
#include <vector>

#include "c/convert.hpp"

namespace {

using namespace fusenorm;

std::vector<char> memory;
std::map<std::string, std::string> given;

template <class C, class Cpp>
void assign(C& c, Cpp& twin, const std::string& path) {
  if constexpr (std::is_class_v<C> && !std::same_as<C, fusenorm_optional>) {
    c::for_each_field(c, twin, [&](auto& field, auto& other, const char* name) {
      assign(field, other, path + "." + name);
    });
  } else if (const auto entry = given.extract(path)) {
    std::istringstream numbers(entry.mapped());
    if constexpr (std::is_array_v<C>) {
      std::copy(std::istream_iterator<int64_t>(numbers), {}, c);
    } else if constexpr (std::is_pointer_v<C>) {
      c = reinterpret_cast<C>(&memory.at(std::stoul(entry.mapped())));
    } else if constexpr (std::same_as<C, fusenorm_optional>) {
      c = {1, std::stof(entry.mapped())};
    } else {
      numbers >> c;
    }
  }
}

template <class Cpp, class C>
Cpp argument(const char* name) {
  C c;
  Cpp twin{};
  c::fill<Cpp>(&c, sizeof c);
  assign(c, twin, name);
  return c::read<Cpp>(&c, name);
}

}  // namespace

int main(int count, char** arguments) {
  memory.assign(std::istreambuf_iterator<char>(std::cin), {});
  for (const std::string_view text : std::vector(arguments + 2, arguments + count)) {
    given.emplace(text.substr(0, text.find('=')), text.substr(text.find('=') + 1));
  }
  const std::string_view function = arguments[1];
  if (function == "quantize") {
    quantize(argument<ConstView, fusenorm_view>("in.x"),
             argument<Fp8Tensor, fusenorm_fp8_tensor>("out.y.fp8"));
  } else if (function == "qk_norm_rope") {
    rope_forward(argument<RopeInputs, fusenorm_rope_inputs>("in"),
                 argument<RopeOutputs, fusenorm_rope_outputs>("out"));
  } else {
    norm_forward(argument<NormInputs, fusenorm_norm_inputs>("in"),
                 argument<NormOutputs, fusenorm_norm_outputs>("out"));
  }
  if (!given.empty()) throw std::invalid_argument("no field is named " + given.begin()->first);
  std::cout.write(memory.data(), static_cast<std::streamsize>(memory.size()));
}
