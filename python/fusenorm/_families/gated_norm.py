"""`gated_rms_norm`."""

from typing import Any, NamedTuple

from torch import Tensor

from fusenorm import _C, _checks, _torch
from fusenorm._families import sink
from fusenorm._families.cast import Quantize, QuantizeCall
from fusenorm._families.family import Family
from fusenorm._fp8 import Fp8
from fusenorm._kernels.cast import cast_of
from fusenorm._kernels.gated_norm import GATED_NORM
from fusenorm._kernels.results import Tensors
from fusenorm._native.gated_norm import gated_norm


class GatedNormCall(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor | None
    eps: float
    gate_first: bool
    group: int | None
    round_before_weight: bool
    quant: Fp8 | None


class GatedNorm(Family[GatedNormCall]):
    record = GatedNormCall

    def check(self, call: GatedNormCall) -> None:
        x = call.x
        _checks.tensor("x", x)
        _checks.tensor("gate", call.gate, shape=x.shape, device=x.device)
        _checks.per_column("weight", call.weight, x)
        _checks.number("eps", call.eps, at_least=0)
        _checks.flag("gate_first", call.gate_first)
        _checks.flag("round_before_weight", call.round_before_weight)
        if call.group is not None:
            _checks.size("group", call.group)
            if x.shape[-1] % call.group:
                raise _checks.wrong_value("group", f"a divisor of {x.shape[-1]}", call.group)
        inputs = {"x": x, "gate": call.gate, "weight": call.weight}
        sink.check(call.quant, None, x, x.shape, x.dtype, inputs)

    def fused(self, call: GatedNormCall) -> Any:
        quant, group = call.quant, call.group
        if (
            quant is not None
            and quant.scale is None
            and group is not None
            and group != call.x.shape[-1]
            and (quant.group is None or group % quant.group)
        ):
            # An FP8 group reaches across slices, which different blocks hold.
            return Quantize().fused(QuantizeCall(self.fused(call._replace(quant=None)), quant))
        options = group or 0, call.eps, call.gate_first, call.round_before_weight
        return sink.assemble(quant, None, GATED_NORM(*call[:3], *options, *cast_of(quant))[:3])

    def native(self, call: GatedNormCall) -> Tensors:
        return sink.native_outputs(gated_norm(*call[:7]).to(call.x.dtype).contiguous(), call.quant)

    def deliver(self, call: GatedNormCall, computed: Tensors) -> Any:
        return sink.deliver(call.quant, None, computed)

    def shortcut(self, fields: tuple[Any, ...]) -> Any:
        x, gate, weight, eps, gate_first, group, early, quant = fields
        if quant is not None or not (group is None or (type(group) is int and group > 0)):
            return None
        if _C.plain_and_differentiated(x, gate, weight) is not False:
            return None
        y = _torch.empty_rows(x)
        _C.gated_norm_forward(
            x, gate, weight, eps, gate_first, group or 0, early, y, None, None, None
        )
        return y
