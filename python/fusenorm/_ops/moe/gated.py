"""The backward pass of an expert's gated activation, second product and weighted sum, as one.

A weight's gradient is `dout . y`, which equals `(dout @ down) . act`. Taken so, in the activation's
backward kernel, it needs neither y nor the activation's result kept, and y is not read again.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusenorm._dispatch.backends import Arguments
from fusenorm._dispatch.op import is_steered, private_operation
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.record import Added, Constant, Named, Route, Wanted
from fusenorm._ops.activation.functions import GATED
from fusenorm._ops.activation.kernels import Activation, ScaledActivationGradients
from fusenorm._ops.moe.kernels import MoeCombine, MoePermute, Routing
from fusenorm._ops.moe.routed import input_gradient
from fusenorm._ops.products.grouped import GroupedLinear, GroupedOuter

_DEFAULTS = {"alpha": 1.0, "up_offset": 0.0, "interleaved": False, "round_activation": False}


def unbound(activation: object) -> tuple[object, Arguments]:
    """The function, and the options that `functools.partial` has given it."""
    if isinstance(activation, functools.partial) and not activation.args:
        return activation.func, activation.keywords
    return activation, {}


def usual_gate(activation: object) -> tuple[int, float | None] | None:
    """The kind and the limit of one of our gated activations, if it has no rarer option."""
    activation, options = unbound(activation)
    if any(n != "limit" and (n not in _DEFAULTS or v != _DEFAULTS[n]) for n, v in options.items()):
        return None
    for kind, function in GATED.items():
        # Another back end brings its own backward pass.
        if function is activation and not any(map(is_steered, (function.__name__, "moe_combine"))):
            return kind, options.get("limit")
    return None


@kernel
class GatedCombine(MoeCombine):
    """y is `linear(activation(x), down)`, computed without a history."""

    name = "moe_gated_combine"
    composed = True

    y: Constant[Tensor]
    x: Tensor
    down: Tensor
    transposed: int  # as in `GroupedLinear`
    kind: int
    limit: float | None
    column_scale: Added[Constant[Tensor] | None] = None  # of `down`, if y was computed in FP8

    def _product(self, rows: Tensor | None) -> GroupedLinear:
        return GroupedLinear.like(self, x=rows, weight=self.down, bias=None, clears=False)

    def formula(self) -> Named:
        activated = Activation(x=self.x, kind=self.kind, limit=self.limit).formula()["y"]
        y = self._product(activated).formula()["y"]
        return MoeCombine.like(self, y=y).formula()

    def compute(self) -> Named:
        return {"out": MoeCombine.operator(self.y, self.rows, self.offsets, self.weights)}

    def kept(self) -> Sequence[str]:
        return "rows", "offsets", "weights", "x", "down", "column_scale"

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        def permuted(x: Tensor, rows: Tensor) -> Tensor:
            return route.launch(MoePermute(x=x, rows=rows, offsets=self.offsets), {})["y"]

        # The weights move as tokens of one column and one choice.
        each = self.rows.reshape(-1, 1)
        dy = permuted(incoming["out"], self.rows)
        call = ScaledActivationGradients(
            dy=input_gradient(route, self._product(None), dy, self.column_scale),
            x=self.x,
            kind=self.kind,
            gated=True,
            limit=self.limit,
            row_scale=permuted(kept["weights"].reshape(-1, 1).to(torch.float32), each),
            want_dx="x" in wanted,
            want_y="down" in wanted,
        )
        outputs = route.launch(call, {})
        found = {"x": outputs["dx"]} if "x" in wanted else {}
        if "down" in wanted:
            left, right = (outputs["y"], dy) if self.transposed else (dy, outputs["y"])
            outer = GroupedOuter(left=left, right=right, offsets=self.offsets)
            found["down"] = route.launch(outer, {})["y"]
        if "weights" in wanted:
            back = MoeCombine(
                y=outputs["drow_scale"], rows=each, offsets=self.offsets, weights=None
            )
            found["weights"] = route.launch(back, {})["out"].reshape(self.rows.shape)
        return found


@private_operation(GatedCombine)
def moe_combine(
    y: Tensor,
    routing: Routing,
    weights: Tensor,
    x: Tensor,
    down: Tensor,
    transposed: int,
    kind: int,
    limit: float | None,
    column_scale: Tensor | None,
) -> Tensor:
    """The public one's result, with the history of x, `down` and the weights."""
