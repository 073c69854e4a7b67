"""A factor for each head of each token: the gates before and after Mamba2's scan."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._dispatch.gradients import Gradients, of_fields
from fusenorm._dispatch.op import operation
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.record import Call, Named, Result, Role, Route, Rows, Wanted
from fusenorm._ops.mixers.sequences import check_axes


@kernel
class HeadScaling(Call):
    name = "scale_heads"
    outputs = ("y",)

    x: Rows
    factors: Tensor
    addend: Rows | None

    def check(self) -> None:
        x = self.x
        check_axes("x", x, "batch", "tokens", "heads", "width")
        checks.tensor("factors", self.factors, shape=tuple(x.shape[:3]), device=x.device)
        checks.like("addend", self.addend, x, x.dtype)

    def results(self) -> dict[str, Result]:
        return {"y": Result(Role.WHOLE, self.x.shape, self.x.dtype)}

    def formula(self) -> Named:
        y = self.x.float() * self.factors.float()[..., None]
        return {"y": y if self.addend is None else y + self.addend}

    def kept(self) -> Sequence[str]:
        return "x", "factors"

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        call = HeadScalingGradients.like(self, dy=incoming["y"])
        return of_fields(route.launch(call, {})) | {"addend": incoming["y"]}


@kernel
class HeadScalingGradients(Gradients):
    name = "scale_heads_backward"
    outputs = ("dx", "dfactors")

    x: Rows
    factors: Tensor
    dy: Rows

    def results(self) -> dict[str, Result]:
        tensors = {"dx": self.x, "dfactors": self.factors}
        return {name: Result(Role.WHOLE, t.shape, t.dtype) for name, t in tensors.items()}

    def formula(self) -> Named:
        dy = self.dy.float()
        return {"dx": dy * self.factors.float()[..., None], "dfactors": (dy * self.x).sum(-1)}


@operation(HeadScaling)
def scale_heads(x: Tensor, factors: Tensor, addend: Tensor | None = None) -> Tensor:
    """`x * factors[..., None] + addend`, in x's dtype.

    Args:
        x: `[B, T, H, D]`.
        factors: `[B, T, H]`, in any of the three dtypes.
        addend: Like x.
    """


def scaled(x: Tensor, factors: Tensor, addend: Tensor | None = None) -> Tensor:
    """A compiler fuses the formula by itself, and its programs then hold no private operator."""
    if torch.compiler.is_compiling():
        return HeadScaling(x=x, factors=factors, addend=addend).formula()["y"].to(x.dtype)
    return scale_heads(x, factors, addend)
