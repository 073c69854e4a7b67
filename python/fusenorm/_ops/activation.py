"""The activations. Each is computed in float32 and rounded once."""

import math
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._base.formats import Fp8, Quantized
from fusenorm._dispatch.gradients import Gradients, by_formula, dtype_if, of_fields
from fusenorm._dispatch.op import operation
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.record import (
    Added,
    Constant,
    Named,
    Result,
    Role,
    Route,
    Rows,
    Wanted,
    optional,
)
from fusenorm._ops.sink import Sink

SILU, GELU, GELU_TANH, RELU, RELU_SQUARED = range(5)  # fusenorm::Activation

# Past this both GELUs' gates are exactly 0 or 1. PyTorch's own GELUs overflow to NaN far out.
_SATURATION = 15.0


@kernel
class Activation(Sink):
    name = "activation"
    outputs = writable = ("y", "data", "scale")

    x: Rows
    up: Rows | None = None
    bias: Tensor | None = None
    kind: int
    gated: bool = True
    limit: float | None = None
    numbers: Added[Constant[Tensor | None]] = None

    def check(self) -> None:
        x = self.x
        checks.tensor("x", x)
        checks.like("up", self.up, x, x.dtype)
        checks.per_column("bias", self.bias, x)
        packed = self.gated and self.up is None
        if packed and x.shape[-1] % 2:
            raise checks.wrong_value("x", "an even width, for gate and up", x.shape[-1])
        if self.limit is not None:
            checks.number("limit", self.limit, at_least=1e-30)

        shape = self._shape()
        rows, columns = {"x": x, "up": self.up}, {"bias": self.bias}
        written = self.check_sink(shape, x.dtype, {**rows, **columns})
        if packed and self.out is not None:
            rows = {"x": x[..., : shape[-1]], "the second half of x": x[..., shape[-1] :]}
        checks.writes(written, rows, columns)

    def _shape(self) -> tuple[int, ...]:
        shape = self.x.shape
        return (*shape[:-1], shape[-1] // 2) if self.gated and self.up is None else shape

    def results(self) -> dict[str, Result]:
        return self.sink_results(self._shape(), self.x.dtype)

    def formula(self) -> Named:
        x = self.x.float()
        if not self.gated:
            y = _function(x if self.bias is None else x + self.bias.float(), self.kind)
            return self.sink_formula(y.to(self.x.dtype))
        half = x.shape[-1] // 2
        gate, up = (x[..., :half], x[..., half:]) if self.up is None else (x, self.up.float())
        if self.limit is not None:
            gate, up = _clamp(gate, -math.inf, self.limit), _clamp(up, -self.limit, self.limit)
        return self.sink_formula((_function(gate, self.kind) * up).to(self.x.dtype))

    def kept(self) -> Sequence[str]:
        return "x", "up", "bias"

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        wants = {f"want_d{name}": True for name in wanted}
        return of_fields(
            route.launch(ActivationGradients.like(self, dy=incoming["y"], **wants), {})
        )


@kernel
class ActivationGradients(Gradients):
    name = "activation_backward"
    outputs = ("dx", "dup", "dbias")

    dy: Rows
    x: Rows
    up: Rows | None = None
    bias: Tensor | None = None
    kind: int
    gated: bool
    limit: float | None = None
    want_dx: bool = False
    want_dup: bool = False
    want_dbias: bool = False
    numbers: Added[Constant[Tensor | None]] = None

    def results(self) -> dict[str, Result]:
        shape = self.x.shape
        dx, dup = dtype_if(self.want_dx, self.x), dtype_if(self.want_dup, self.up)
        dbias = optional(Role.SUM, shape[-1:], dbias=dtype_if(self.want_dbias, self.bias))
        return {**optional(Role.ROWS, shape, dx=dx, dup=dup), **dbias}

    def formula(self) -> Named:
        return by_formula(Activation.like(self), {"y": self.dy})


@kernel
class ActivationGradientsAndResult(ActivationGradients):
    """For a caller that did not keep y. Writing it here costs a third of computing it apart."""

    name = "activation_backward_and_result"
    outputs = (*ActivationGradients.outputs, "y")  # type: ignore[assignment]

    def results(self) -> dict[str, Result]:
        return {**super().results(), "y": Result(Role.ROWS, self.dy.shape, self.x.dtype)}

    def formula(self) -> Named:
        return {**super().formula(), **Activation.like(self).formula()}

    def execute(self, route: Route) -> Any:
        outputs = route.launch(self, {})
        return tuple([outputs[name] for name in self.results()])


def _function(x: Tensor, kind: int) -> Tensor:
    if kind == SILU:
        return torch.nn.functional.silu(x)
    if kind in (RELU, RELU_SQUARED):
        return x.relu() if kind == RELU else x.relu().square()
    near = _clamp(x, -_SATURATION, _SATURATION)
    if kind == GELU:
        gate = 0.5 * torch.erfc(near * -math.sqrt(0.5))
    else:
        gate = torch.sigmoid(math.sqrt(8 / math.pi) * (near + 0.044715 * near * near * near))
    # The product with a saturated gate is taken apart, or its gradient could be inf * 0.
    return torch.where(x > _SATURATION, x, near * gate)


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    """Passes the gradient at the boundaries, as not every release of `torch.clamp` does."""
    return torch.where(x > high, high, torch.where(x < low, low, x))


@overload
def silu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def silu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: Fp8,
    out: Quantized | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Quantized: ...
@operation(Activation, kind=SILU)
def silu_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    quant: Fp8 | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Any:
    """Return `silu(gate) * up`.

    Args:
        x: The gate if `up` is given. Otherwise `[..., 2d]`: the gate, then up.
        up: x's shape and dtype.
        limit: Clamp the gate from above, before the activation, and up from both sides.
        quant: Return a `Quantized`. For inference, unless it has `keep_unquantized`.
        out: Write the result here and return it. For inference.
        backend: A back end's name. It is an error if that one cannot take the call.
    """


@overload
def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: Fp8,
    out: Quantized | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Quantized: ...
@operation(Activation, kind=GELU)
def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    quant: Fp8 | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Any:
    """Return `gelu(gate) * up`, in the erf form. The arguments are those of `silu_and_mul`."""


@overload
def gelu_tanh_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def gelu_tanh_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: Fp8,
    out: Quantized | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Quantized: ...
@operation(Activation, kind=GELU_TANH)
def gelu_tanh_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    quant: Fp8 | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Any:
    """Return `gelu(gate) * up`, in the tanh form. The arguments are those of `silu_and_mul`."""


@overload
def bias_gelu(
    x: Tensor,
    bias: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def bias_gelu(
    x: Tensor,
    bias: Tensor | None = ...,
    *,
    quant: Fp8,
    out: Quantized | None = ...,
    backend: str | None = ...,
) -> Quantized: ...
@operation(Activation, kind=GELU_TANH, gated=False)
def bias_gelu(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    quant: Fp8 | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Any:
    """Return `gelu(x + bias)`, in the tanh form. The options are those of `silu_and_mul`."""


@operation(Activation)
def activation(
    x: Tensor,
    kind: int,
    gated: bool,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    quant: Fp8 | None = None,
) -> Any:
    """Any of the kernels' activations, gated or not."""


@operation(ActivationGradientsAndResult, gated=True, want_dx=True)
def gated_backward(
    dy: Tensor, x: Tensor, up: Tensor | None, kind: int, limit: float | None, want_dup: bool
) -> tuple[Tensor, ...]:
    """The gradients of x and, if wanted, of up; then the activation's result."""
