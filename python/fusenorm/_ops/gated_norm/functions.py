"""RMSNorm with a SiLU gate. docs/numerics.md gives the rounding points."""

from collections.abc import Sequence
from typing import Any, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from fusenorm._base import checks
from fusenorm._base.formats import Cast, Quantized
from fusenorm._dispatch.gradients import Gradients, by_formula, dtype_if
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
    Statistics,
    Wanted,
    optional,
)
from fusenorm._ops.norm import formulas as steps
from fusenorm._ops.shared.rounding import rounded
from fusenorm._ops.shared.sink import Sink


@kernel
class GatedNorm(Sink):
    name = "gated_norm"
    outputs = ("y", "data", "scale", "statistics")
    for_backward = ("statistics",)

    x: Rows
    gate: Rows
    weight: Tensor | None
    slice_width: int  # 0 for the whole row
    eps: float
    gate_first: bool
    round_before_weight: bool
    numbers: Added[Constant[Tensor | None]] = None

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        group = arguments.pop("group")
        if group is not None:
            checks.size("group", group)
        return cls(slice_width=group or 0, **arguments)

    def check(self) -> None:
        x = self.x
        checks.tensor("x", x)
        checks.tensor("gate", self.gate, shape=x.shape, device=x.device)
        checks.per_column("weight", self.weight, x)
        checks.number("eps", self.eps, at_least=0)
        checks.flag("gate_first", self.gate_first)
        checks.flag("round_before_weight", self.round_before_weight)
        if self.slice_width and x.shape[-1] % self.slice_width:
            raise checks.wrong_value("group", f"a divisor of {x.shape[-1]}", self.slice_width)
        self.check_sink(x.shape, x.dtype, {"x": x, "gate": self.gate, "weight": self.weight})

    def _slices(self) -> int:
        return self.x.shape[-1] // self.slice_width if self.slice_width else 1

    def results(self) -> dict[str, Result]:
        saved = Result(Role.ROWS, (*self.x.shape[:-1], self._slices()), torch.float32, False)
        return {**self.sink_results(self.x.shape, self.x.dtype), "statistics": saved}

    def formula(self) -> Named:
        dtype, factor = self.x.dtype, torch.nn.functional.silu(self.gate.float())
        v = self.x.float() * factor if self.gate_first else self.x.float()
        sliced = v.unflatten(-1, (self._slices(), self.slice_width)) if self.slice_width else v
        n = steps.normalise(sliced, steps.RMS, self.eps)[0].reshape(v.shape)
        early = dtype if self.round_before_weight else torch.float32
        y = steps.affine(n, self.weight, None, 0.0, early)
        return self.sink_formula((y if self.gate_first else rounded(y, dtype) * factor).to(dtype))

    def kept(self) -> Sequence[str]:
        return "x", "gate", "weight", "statistics"

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        fields = {"statistics": kept["statistics"], "dy": incoming["y"]}
        return GatedNormGradients.of_wanted(self, route, wanted, **fields)


@kernel
class GatedNormGradients(Gradients):
    name = "gated_norm_backward"
    outputs = ("dx", "dgate", "dweight")

    x: Rows
    gate: Rows
    weight: Tensor | None
    statistics: Statistics
    dy: Rows
    slice_width: int
    eps: float
    gate_first: bool
    round_before_weight: bool
    want_dx: bool = False
    want_dgate: bool = False
    want_dweight: bool = False
    numbers: Added[Constant[Tensor | None]] = None

    def results(self) -> dict[str, Result]:
        shape = self.x.shape
        dx, dgate = dtype_if(self.want_dx, self.x), dtype_if(self.want_dgate, self.gate)
        dweight = optional(Role.SUM, shape[-1:], dweight=dtype_if(self.want_dweight, self.weight))
        return {**optional(Role.ROWS, shape, dx=dx, dgate=dgate), **dweight}

    def formula(self) -> Named:
        return by_formula(GatedNorm.like(self), {"y": self.dy})


class _GateOptions(TypedDict, total=False):
    gate_first: bool
    group: int | None
    round_before_weight: bool
    backend: str | None


@overload
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: None = None,
    **options: Unpack[_GateOptions],
) -> Tensor: ...
@overload
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: Cast,
    **options: Unpack[_GateOptions],
) -> Quantized: ...
@operation(GatedNorm)
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    gate_first: bool = False,
    group: int | None = None,
    round_before_weight: bool = False,
    quant: Cast | None = None,
    backend: str | None = None,
) -> Tensor | Quantized:
    """Return `rms_norm(x) * silu(gate)`, as in Qwen3-Next. The result has x's dtype.

    The other arguments are those of `rms_norm`.

    Args:
        gate: x's shape, in any of the three dtypes.
        gate_first: Return `rms_norm(x * silu(gate))`, as in Mamba2.
        group: Normalise slices of this width, which must divide x's. The weight spans them all.
    """
