"""The gated activations and `bias_gelu`."""

from typing import Any, NamedTuple

from torch import Tensor

from fusenorm import _C, _checks
from fusenorm._families import sink
from fusenorm._families.family import Family
from fusenorm._fp8 import Fp8
from fusenorm._kernels.activation import ACTIVATION, activate, result_shape
from fusenorm._kernels.cast import cast_of
from fusenorm._kernels.results import Tensors
from fusenorm._native import activation as native


class ActivationCall(NamedTuple):
    x: Tensor
    up: Tensor | None = None
    bias: Tensor | None = None
    kind: int = native.SILU
    gated: bool = True
    limit: float | None = None
    quant: Fp8 | None = None
    out: sink.Out = None


class Activations(Family[ActivationCall]):
    record = ActivationCall

    def check(self, call: ActivationCall) -> None:
        x = call.x
        _checks.tensor("x", x)
        _checks.like("up", call.up, x, x.dtype)
        _checks.per_column("bias", call.bias, x)
        packed = call.gated and call.up is None
        if packed and x.shape[-1] % 2:
            raise _checks.wrong_value("x", "an even width, for gate and up", x.shape[-1])
        if call.limit is not None:
            _checks.number("limit", call.limit, at_least=1e-30)

        shape = result_shape(x, call.up, call.gated)
        rows, columns = {"x": x, "up": call.up}, {"bias": call.bias}
        written = sink.check(call.quant, call.out, x, shape, x.dtype, {**rows, **columns})
        if packed and call.out is not None:
            rows = {"x": x[..., : shape[-1]], "the second half of x": x[..., shape[-1] :]}
        _checks.writes(written, rows, columns)

    def fused(self, call: ActivationCall) -> Any:
        outputs = ACTIVATION.into((*call[:6], *cast_of(call.quant)), sink.given(call.out))
        return sink.assemble(call.quant, call.out, outputs)

    def native(self, call: ActivationCall) -> Tensors:
        y = native.activate(*call[:6]).to(call.x.dtype).contiguous()
        return sink.native_outputs(y, call.quant)

    def deliver(self, call: ActivationCall, computed: Tensors) -> Any:
        return sink.deliver(call.quant, call.out, computed)

    def shortcut(self, fields: tuple[Any, ...]) -> Any:
        x, up, bias, kind, gated, limit, quant, out = fields
        if quant is not None or out is not None:
            return None
        trains = _C.plain_and_differentiated(x, up, bias)
        if trains:
            return ACTIVATION.training_shortcut(*fields[:6], *cast_of(None))[0]
        return None if trains is None else activate(x, up, bias, kind, gated, limit)


ACTIVATIONS = Activations()
