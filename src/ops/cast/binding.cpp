// The kernels of the FP8 casts, as python/fusenorm/_ops/cast calls them.
#include "python/call.hpp"

namespace fusenorm::python {
namespace {

void to_fp8(Call& call) { call.run(quantize, call.view("x"), call.fp8()); }

void from_fp8(Call& call) {
  const bool fixed = call.flag("fixed");
  const Fp8Tensor quantized = call.fp8("scale", {.group = static_cast<int>(call.integer("group")),
                                                 .power_of_two = !fixed,
                                                 .layout = call.choice<ScaleLayout>("layout"),
                                                 .fixed_scale = fixed});
  call.run(dequantize, quantized, call.view("y"));
}

void to_tiles(Call& call) {
  TileOutputs outputs{.scales = call.view("scale"),
                      .per_column = call.flag("per_column"),
                      .min_amax = call.number("min_amax")};
  (call.flag("transposed") ? outputs.transposed : outputs.data) = call.view("data");
  call.run(quantize_tiles, call.view("x"), outputs);
}

const Binding to_fp8_binding("quantize", to_fp8);
const Binding from_fp8_binding("dequantize", from_fp8);
const Binding to_tiles_binding("quantize_tiles", to_tiles);

}  // namespace
}  // namespace fusenorm::python
