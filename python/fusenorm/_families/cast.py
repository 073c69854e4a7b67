"""`quantize`, `dequantize` and the casts in tiles."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm import _checks
from fusenorm._families import sink
from fusenorm._families.family import Family
from fusenorm._fp8 import Fp8, Quantized
from fusenorm._kernels.cast import DEQUANTIZE, QUANTIZE, cast_of
from fusenorm._kernels.results import Tensors
from fusenorm._kernels.tiles import QUANTIZE_TILES, TileCall
from fusenorm._native import fp8 as native


class QuantizeCall(NamedTuple):
    x: Tensor
    quant: Fp8
    out: Quantized | None = None


class DequantizeCall(NamedTuple):
    q: Quantized
    dtype: torch.dtype


class Quantize(Family[QuantizeCall]):
    record = QuantizeCall

    def check(self, call: QuantizeCall) -> None:
        x, quant, out = call
        _checks.tensor("x", x)
        if not isinstance(quant, Fp8):
            raise _checks.wrong_type("quant", "an Fp8", quant)
        _checks.writes(sink.check(quant, out, x, x.shape, x.dtype, {"x": x}), {"x": x}, {})

    def fused(self, call: QuantizeCall) -> Any:
        x, quant, out = call
        kept, *targets = sink.given(out)
        outputs = QUANTIZE.into((x.detach(), *cast_of(quant)), tuple(targets))
        if kept is not None:
            kept.copy_(x)
        return sink.assemble(quant, out, (x if quant.keep_unquantized else None, *outputs))

    def native(self, call: QuantizeCall) -> Tensors:
        return sink.native_outputs(call.x, call.quant)

    def deliver(self, call: QuantizeCall, computed: Tensors) -> Any:
        return sink.deliver(call.quant, call.out, computed)


class Dequantize(Family[DequantizeCall]):
    record = DequantizeCall

    def check(self, call: DequantizeCall) -> None:
        q = call.q
        if not isinstance(q, Quantized):
            raise _checks.wrong_type("q", "a Quantized", q)
        sink.check_quantized("q", q)
        _checks.float_dtype("dtype", call.dtype)
        _checks.no_gradient("dequantize", {"q.data": q.data, "q.scale": q.scale}, "detach it")

    def first_tensor(self, call: DequantizeCall) -> Tensor:
        return call.q.data

    def fused(self, call: DequantizeCall) -> Any:
        q, cast = call.q, cast_of(call.q.spec)
        fixed = cast.fixed_scale is not None
        return DEQUANTIZE(q.data, q.scale, cast.group, cast.layout, fixed, call.dtype)[0]

    def native(self, call: DequantizeCall) -> Tensor:
        return native.dequantize(call.q, call.dtype)


class Tiles(Family[TileCall]):
    record = TileCall

    def check(self, call: TileCall) -> None:
        _checks.tensor("x", call.x)
        if call.x.dim() != 2:
            raise _checks.wrong_value("x", "2 dimensions", list(call.x.shape))

    def fused(self, call: TileCall) -> Tensors:
        return QUANTIZE_TILES(call.x.detach(), *call[1:])

    def native(self, call: TileCall) -> Tensors:
        return native.quantize_tiles(call.x, bool(call.per_column), call.transposed, call.min_amax)
