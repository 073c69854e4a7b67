// The kernel for 4-bit weights, as python/fusenorm/_ops/products/four_bit.py calls it.
#include "python/call.hpp"

namespace fusenorm::python {
namespace {

void from_four_bits(Call& call) {
  const FourBitTensor quantized{.data = call.view("data"),
                                .scales = call.view("scales"),
                                .scale_codes = call.view("scale_codes"),
                                .scale_table = call.view("scale_table"),
                                .scale_offset = call.column("scale_offset"),
                                .kind = call.choice<FourBitKind>("kind"),
                                .rounding = call.dtype("rounding"),
                                .block = static_cast<int>(call.integer("block")),
                                .scale_block = static_cast<int>(call.integer("scale_block"))};
  call.run(dequantize_4bit, quantized, call.view("y"));
}

const Binding binding("dequantize_4bit", from_four_bits);

}  // namespace
}  // namespace fusenorm::python
