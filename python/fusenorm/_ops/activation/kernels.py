"""The records of the activations' kernels. Each computes in float32 and rounds once."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._dispatch.gradients import Gradients, by_formula, dtype_if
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
from fusenorm._dispatch.routes import ByFormula
from fusenorm._ops.shared.rounding import rounded
from fusenorm._ops.shared.sink import Sink
from fusenorm._torch import internals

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
    alpha: Added[float] = 1.0
    up_offset: Added[float] = 0.0
    interleaved: Added[bool] = False
    round_activation: Added[bool] = False
    counts: Added[Annotated[Constant[Tensor | None], "contiguous"]] = None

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
        checks.number("alpha", self.alpha)
        checks.number("up_offset", self.up_offset)
        checks.flag("interleaved", self.interleaved)
        checks.flag("round_activation", self.round_activation)
        if self.interleaved and not packed:
            raise checks.wrong_value("interleaved", "False, since up is given", True)
        if self.counts is not None:
            self._check_counts()

        shape = self._shape()
        rows, columns = {"x": x, "up": self.up}, {"bias": self.bias}
        written = self.check_sink(shape, x.dtype, {**rows, **columns})
        if packed and self.out is not None:
            rows = dict(zip(("x", "the second half of x"), self._halves(x), strict=True))
        checks.writes(written, rows, columns)

    def _check_counts(self) -> None:
        x = self.x
        if x.dim() != 3:
            raise checks.wrong_value("x", "[experts, rows, width] with counts", list(x.shape))
        checks.tensor(
            "counts", self.counts, dtypes=(torch.int32,), shape=x.shape[:1], device=x.device
        )
        checks.no_gradient("counts", {"x": x, "up": self.up}, "detach it")
        if getattr(self.quant, "layout", None) == "mx":
            raise checks.wrong_value("quant.layout", "another than 'mx' with counts", "'mx'")

    def _halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        half = x.shape[-1] // 2
        return (x[..., ::2], x[..., 1::2]) if self.interleaved else (x[..., :half], x[..., half:])

    def scales_for_each(self) -> bool:
        return self.counts is not None

    def _shape(self) -> tuple[int, ...]:
        shape = self.x.shape
        return (*shape[:-1], shape[-1] // 2) if self.gated and self.up is None else shape

    def results(self) -> dict[str, Result]:
        results = self.sink_results(self._shape(), self.x.dtype)
        if self.counts is None:
            return results
        return {
            n: Result(Role.WHOLE, r.shape, r.dtype, False, r.layout) for n, r in results.items()
        }

    def execute(self, route: Route) -> object:
        if self.counts is None or self.out is None or not isinstance(route, ByFormula):
            return super().execute(route)
        outputs, given = route.launch(self, {}), self.given()
        unused = torch.arange(self.x.shape[1], device=self.x.device) >= self.counts[:, None]
        for name, target in given.items():
            kind = torch.uint8 if target.itemsize == 1 else target.dtype  # `where` takes no FP8
            old = target.view(kind)
            old.copy_(torch.where(unused[..., None], old, outputs[name].view(kind)))
        return self.deliver(route, outputs | given)

    def formula(self) -> Named:
        x = self.x.float()
        if not self.gated:
            y = _function(x if self.bias is None else x + self.bias.float(), self.kind)
            return self.sink_formula(y.to(self.x.dtype))
        gate, up = self._halves(x) if self.up is None else (x, self.up.float())
        if self.limit is not None:
            gate, up = _clamp(gate, -math.inf, self.limit), _clamp(up, -self.limit, self.limit)
        if self.alpha == 1:
            value = _function(gate, self.kind)
        else:  # the clamp keeps inf * 0 out of the gradient
            value = gate * _clamp(self.alpha * gate, -128.0, 128.0).sigmoid()
        value = rounded(value, self.x.dtype) if self.round_activation else value
        up = up if self.up_offset == 0 else up + self.up_offset
        return self.sink_formula((value * up).to(self.x.dtype))

    def kept(self) -> Sequence[str]:
        return "x", "up", "bias"

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        return ActivationGradients.of_wanted(self, route, wanted, dy=incoming["y"])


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
    alpha: Added[float] = 1.0
    up_offset: Added[float] = 0.0
    interleaved: Added[bool] = False
    round_activation: Added[bool] = False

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

    def execute(self, route: Route) -> tuple[Tensor, ...]:
        outputs = route.launch(self, {})
        return tuple([outputs[name] for name in self.results()])


@kernel
class ScaledActivationGradients(ActivationGradients):
    """Of a packed gate whose result, y, is multiplied by a float32 for each row."""

    name = "scaled_activation_backward"
    outputs = (*ActivationGradients.outputs, "y", "drow_scale")  # type: ignore[assignment]

    row_scale: Rows
    want_y: bool = False

    def results(self) -> dict[str, Result]:
        y = optional(Role.ROWS, self.dy.shape, y=dtype_if(self.want_y, self.x))
        dscale = Result(Role.ROWS, self.row_scale.shape, torch.float32)
        return {**super().results(), **y, "drow_scale": dscale}

    def formula(self) -> Named:
        forward, dy = Activation.like(self, x=self.x.float()), self.dy.float()
        y = forward.formula()["y"]
        found = {"y": y * self.row_scale, "drow_scale": (dy * y).sum(-1, keepdim=True)}
        return by_formula(forward, {"y": dy * self.row_scale}) | found


def _function(x: Tensor, kind: int) -> Tensor:
    if kind == SILU:
        return torch.nn.functional.silu(x)
    if kind in (RELU, RELU_SQUARED):
        return x.relu() if kind == RELU else x.relu().square()
    if internals.is_exporting_onnx():  # which has a node for it
        return torch.nn.functional.gelu(x, approximate="none" if kind == GELU else "tanh")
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
