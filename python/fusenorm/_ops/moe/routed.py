"""An expert's product of rows that were made without a history: permuted, in FP8, or both.

Its backward pass keeps what the rows were made of. Of the tokens that is a k-th of the rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusenorm._base.formats import Quantized
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.record import Call, Constant, Named, Result, Role, Route, Wanted
from fusenorm._ops.moe.kernels import MoeCombine, MoePermute
from fusenorm._ops.products import grouped_fp8
from fusenorm._ops.products.fp8_by_rows import Factor
from fusenorm._ops.products.grouped import GroupedLinear, oriented
from fusenorm._ops.shared.indices import Indices


def input_gradient(
    route: Route, linear: GroupedLinear, dy: Tensor, column_scale: Tensor | None
) -> Tensor:
    """In FP8 if the product was, which has then left those scales."""
    if column_scale is None or torch.is_grad_enabled():  # a second derivative needs a history
        return linear.backward(route, {}, {"y": dy}, {"x": dy.dtype})["x"]
    weight, offsets = linear.weight, linear.offsets
    dx = grouped_fp8.input_gradient(dy, weight, linear.transposed, offsets, column_scale)
    return linear.replaced(bias=None).finished(dx)


@kernel
class RoutedLinear(Call):
    """`GroupedLinear`, of x or of its permutation by `rows`."""

    name = "moe_routed_linear"
    outputs = ("y", "column_scale")
    composed = True

    made: Constant[Tensor]
    scale: Constant[Tensor] | None  # with this, `made` is in FP8
    x: Tensor
    rows: Indices | None
    weight: Tensor
    bias: Tensor | None
    offsets: Indices
    transposed: int
    clears: bool

    def results(self) -> dict[str, Result]:
        y = GroupedLinear.like(self, x=self.made).results()["y"]._replace(dtype=self.weight.dtype)
        scale = Result(Role.WHOLE, (self.weight.shape[2], 1), torch.float32, False)
        return {"y": y} if self.scale is None else {"y": y, "column_scale": scale}

    def formula(self) -> Named:
        x = self.x if self.rows is None else MoePermute.like(self).formula()["y"]
        return GroupedLinear.like(self, x=x).formula()

    def compute(self) -> Named:
        linear = GroupedLinear.like(self, x=self.made)
        if self.scale is None:
            return linear.compute()
        rows = Factor(self.made, self.scale)
        y, scale = grouped_fp8.output(rows, self.weight, self.transposed, self.offsets)
        return {"y": linear.finished(y), "column_scale": scale}

    def kept(self) -> Sequence[str]:
        return *GroupedLinear.like(self).kept(), "rows", "column_scale"

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        linear, found = GroupedLinear.like(self), {}
        if "x" in wanted:  # first, so that its rows are freed before the weight's gradient exists
            found["x"] = input_gradient(route, linear, incoming["y"], kept.get("column_scale"))
            if self.rows is not None:
                back = MoeCombine.like(self, y=found["x"], weights=None)
                found["x"] = route.launch(back, {})["out"]
                del back
        if self.rows is not None and "weight" in wanted:
            linear.x = route.launch(MoePermute.like(self), {})["y"]
        found |= linear.backward(route, kept, incoming, {n: wanted[n] for n in wanted if n != "x"})
        return found


def routed(
    route: Route,
    made: Tensor | Quantized | Factor,
    x: Tensor,
    rows: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    clears: bool,
) -> Named:
    """`weight` is `[experts, outputs, inputs]`."""
    matrices, transposed = oriented(weight)
    data, scale = (made, None) if isinstance(made, Tensor) else (made.data, made.scale)
    fields: dict[str, Any] = {
        "x": x,
        "rows": rows,
        "weight": matrices,
        "bias": bias,
        "offsets": offsets,
    }
    call = RoutedLinear(made=data, scale=scale, transposed=transposed, clears=clears, **fields)
    return route.launch(call, {})
