"""The five norms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm import _checks
from fusenorm._families import sink
from fusenorm._families.family import Family
from fusenorm._fp8 import Fp8
from fusenorm._kernels.cast import cast_of
from fusenorm._kernels.norm import NORM
from fusenorm._kernels.norm_shortcut import shortcut
from fusenorm._kernels.results import Tensors
from fusenorm._native import norm as native


class NormCall(NamedTuple):
    """`shortcut` and the binding take these by position."""

    x: Tensor
    kind: int
    adds: bool
    eps: float
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    variance_size: int | None = None
    x2: Tensor | None = None
    x_scale: float | None = None
    weight_offset: float = 0.0
    round_before_weight: bool = False
    out_scale: float = 1.0
    out_dtype: torch.dtype | None = None
    quant: Fp8 | None = None
    out: sink.Out = None
    residual_out: Tensor | None = None
    round_sum: bool = True


class Norms(Family[NormCall]):
    record = NormCall

    def check(self, call: NormCall) -> None:
        x, residual = call.x, call.residual
        _checks.tensor("x", x)
        _checks.like("x2", call.x2, x, x.dtype)
        if call.adds and residual is None:
            raise _checks.wrong_type("residual", "a tensor", None)
        if residual is not None:
            _checks.like("residual", residual, x, x.dtype, torch.float32)
            _checks.like("residual_out", call.residual_out, x, residual.dtype)
        _checks.per_column("weight", call.weight, x)
        _checks.per_column("bias", call.bias, x)
        _check_options(call)

        rows = {"x": x, "x2": call.x2, "residual": residual}
        columns = {"weight": call.weight, "bias": call.bias}
        written = sink.check(call.quant, call.out, x, x.shape, _dtype(call), {**rows, **columns})
        _checks.writes({**written, "residual_out": call.residual_out}, rows, columns)

    def beyond_kernels(self, call: NormCall) -> str | None:
        return None if call.variance_size is None else "it does not take variance_size"

    def fused(self, call: NormCall) -> Any:
        values = (
            *(call.x, call.x2, call.residual, call.weight, call.bias, call.kind, call.eps),
            *(call.x_scale, call.weight_offset, call.out_scale, call.round_before_weight),
            *(call.round_sum, _dtype(call), *cast_of(call.quant)),
        )
        outputs = NORM.into(values, (*sink.given(call.out), call.residual_out))
        y = sink.assemble(call.quant, call.out, outputs[:3])
        return (y, outputs[3]) if call.adds else y

    def native(self, call: NormCall) -> Tensors:
        x = call.x
        v, new_residual = native.combine(x, call.x2, call.residual, call.x_scale, call.round_sum)
        n, _ = native.normalise(v, call.kind, call.eps, call.variance_size)
        early = x.dtype if call.round_before_weight else torch.float32
        y = native.affine(n, call.weight, call.bias, call.weight_offset, call.out_scale, early)
        return *sink.native_outputs(y.to(_dtype(call)).contiguous(), call.quant), new_residual

    def deliver(self, call: NormCall, computed: Tensors) -> Any:
        y, new_residual = sink.deliver(call.quant, call.out, computed[:3]), computed[3]
        if new_residual is None:
            return y
        if call.residual_out is None:
            return y, new_residual.contiguous()
        return y, call.residual_out.copy_(new_residual)

    shortcut = staticmethod(shortcut)


def _dtype(call: NormCall) -> torch.dtype:
    return call.x.dtype if call.out_dtype is None else call.out_dtype


def _check_options(call: NormCall) -> None:
    _checks.number("eps", call.eps, at_least=0)
    _checks.number("weight_offset", call.weight_offset)
    _checks.number("out_scale", call.out_scale)
    _checks.flag("round_before_weight", call.round_before_weight)
    _checks.flag("round_sum", call.round_sum)
    if call.out_dtype is not None:
        _checks.float_dtype("out_dtype", call.out_dtype)
    if call.x_scale is not None:
        _checks.number("x_scale", call.x_scale)
        if call.x2 is not None:
            raise _checks.wrong_value("x_scale", "None, since x2 is given", call.x_scale)
    size = call.variance_size
    if size is not None:
        if isinstance(size, bool) or not isinstance(size, (int, torch.SymInt)):
            raise _checks.wrong_type("variance_size", "an int", size)
        if not 0 < size <= call.x.shape[-1]:
            raise _checks.wrong_value("variance_size", f"1 to {call.x.shape[-1]}", size)


NORMS = Norms()
