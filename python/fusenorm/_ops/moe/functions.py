"""Mixtures of experts."""

import dataclasses
from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._base.formats import Cast, Quantized
from fusenorm._dispatch.backends import Arguments
from fusenorm._dispatch.op import operation
from fusenorm._dispatch.record import Call, Route
from fusenorm._dispatch.routes import ByFormula
from fusenorm._ops.activation.functions import GATED, silu_and_mul
from fusenorm._ops.activation.functions import activation as any_activation
from fusenorm._ops.moe import gated as moe_gated
from fusenorm._ops.moe.kernels import MoeCombine, MoePermute, MoeRoute, Routing, check_choices
from fusenorm._ops.moe.routed import routed
from fusenorm._ops.products import grouped as moe_products
from fusenorm._ops.products import grouped_fp8
from fusenorm._ops.products.fp8_casts import BY_ROWS
from fusenorm._torch import checkpoints, internals


@operation(MoeRoute)
def moe_route(expert_ids: Tensor, num_experts: int, *, backend: str | None = None) -> Routing:
    """Sort the tokens' choices by expert.

    Args:
        expert_ids: int64 or int32 `[..., k]`. An id outside `0 .. num_experts - 1` is skipped.
        backend: Use this back end, or raise ValueError if it cannot take the call.
    """


@overload
def moe_permute(
    x: Tensor, routing: Routing, *, quant: None = None, backend: str | None = ...
) -> Tensor: ...
@overload
def moe_permute(
    x: Tensor, routing: Routing, *, quant: Cast, backend: str | None = ...
) -> Quantized: ...
@operation(MoePermute)
def moe_permute(
    x: Tensor, routing: Routing, *, quant: Cast | None = None, backend: str | None = None
) -> Tensor | Quantized:
    """Return `[tokens * k, width]`: each token at its choices' rows, and zeros in the others."""


@operation(MoeCombine)
def moe_combine(
    y: Tensor, routing: Routing, weights: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """Return for each token the sum of its choices' rows of y, times their `weights`."""


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Experts(Call):
    """No kernel of its own: it calls the other operations."""

    names = ("x",)
    composed = True

    x: Tensor
    expert_ids: Tensor
    weights: Tensor | None
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: Callable[..., Tensor]
    # A function of the second product's result and each row's expert.
    finish: Callable[[Tensor, Tensor], Tensor] | None = None
    fp8: bool = False  # for `patch`, which has seen that the weights fit

    def check(self) -> None:
        x, gate_up, down = self.x, self.gate_up, self.down
        checks.tensor("x", x)
        check_choices("expert_ids", self.expert_ids, (torch.int64, torch.int32), x)
        if self.weights is not None:
            checks.tensor("weights", self.weights, shape=self.expert_ids.shape, device=x.device)
        dtypes = checks.FLOAT_DTYPES if internals.is_autocast(x) else (x.dtype,)
        checks.tensor("gate_up", gate_up, dtypes=dtypes, device=x.device)
        if gate_up.dim() != 3 or gate_up.shape[0] == 0 or gate_up.shape[2] != x.shape[-1]:
            expected = f"shape [experts, outputs, {x.shape[-1]}]"
            raise checks.wrong_value("gate_up", expected, list(gate_up.shape))
        checks.tensor("down", down, dtypes=dtypes, device=x.device)
        if down.dim() != 3 or down.shape[0] != gate_up.shape[0]:
            expected = f"shape [{gate_up.shape[0]}, outputs, inputs]"
            raise checks.wrong_value("down", expected, list(down.shape))
        for name, matrices in (("gate_up_bias", gate_up), ("down_bias", down)):
            if (bias := getattr(self, name)) is not None:
                checks.tensor(name, bias, dtypes=dtypes, shape=matrices.shape[:2], device=x.device)
        if not callable(self.activation):
            raise checks.wrong_type("activation", "a function", self.activation)

    def execute(self, route: Route) -> Tensor:
        x, activation = self.x, self.activation
        autocast = internals.is_autocast(x)
        dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
        chosen: Arguments = {"backend": route.backend} if isinstance(route, ByFormula) else {}
        function, _ = moe_gated.unbound(activation)
        public = any(function is gated for gated in GATED.values())
        # Another function may carry what unused rows hold to other rows, or to its own parameters.
        clears = not (public or function is any_activation)
        routing = moe_route(self.expert_ids, self.gate_up.shape[0], **chosen)
        offsets, in_use = routing.offsets, None
        casts = self.gate_up.dtype != dtype or self.down.dtype != dtype
        if casts and (few := moe_products.few_in_use(offsets, self.expert_ids.numel())):
            in_use, routing = few[0], Routing(routing.rows, few[1])
        quant: Arguments = {"quant": BY_ROWS} if self.fp8 else {}

        def cast(tensor: Tensor) -> Tensor:
            return (tensor if in_use is None else moe_products.of_experts(tensor, in_use)).to(dtype)

        def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, clears: bool) -> Tensor:
            rows, bias = rows.to(dtype), None if bias is None else cast(bias)
            if self.fp8:
                made = grouped_fp8.rows_of(rows.detach())
                return routed(route, made, rows, None, weight, bias, routing.offsets, clears)["y"]
            return moe_products.linear(rows, weight, bias, routing.offsets, clears, route)

        def first_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            keeps = internals.needs_gradient([weight])
            if not (self.fp8 or (keeps and not chosen and self._permutes_again())):
                return linear(moe_permute(x, routing, **chosen), weight, bias, clears)
            made = moe_permute(x.detach(), routing, **quant)
            x = x.clone() if keeps and x is self.x else x  # which the caller may overwrite
            bias = None if bias is None else cast(bias)
            return routed(route, made, x, routing.rows, weight, bias, routing.offsets, clears)["y"]

        def activated(first: Tensor, **options: object) -> Any:
            rows = activation(first, **chosen, **options) if public else activation(first)
            data = rows.data if isinstance(rows, Quantized) and options else rows
            if isinstance(data, Tensor) and data.shape == (first.shape[0], self.down.shape[2]):
                return rows
            got = list(data.shape) if isinstance(data, Tensor) else type(data).__name__
            raise checks.wrong_value("down", "as many inputs as the activation's result has", got)

        # One name for each stage's rows, so that inference frees them as it goes.
        rows = first_product(x.to(dtype), cast(self.gate_up), self.gate_up_bias)
        down, weights = cast(self.down), self.weights
        if weights is not None and not chosen and (gate := self._usual_gate(rows, down, weights)):
            made, scale = activated(rows.detach(), **quant), None
            if self.fp8:
                unseen = rows.detach(), None, down.detach(), None  # no gradient comes this way
                y, scale = routed(route, made, *unseen, routing.offsets, False).values()
            else:
                y = linear(made, down.detach(), None, False)
            del made
            matrices = moe_products.oriented(down)
            return moe_gated.moe_combine(y, routing, weights, rows, *matrices, *gate, scale)
        rows = activated(rows)
        rows = linear(rows, down, self.down_bias, clears or self.finish is not None)
        if self.finish is not None:
            rows = self.finish(rows, moe_products.experts_of_rows(offsets, rows.shape[0]))
        return moe_combine(rows, routing, weights, **chosen)

    def _permutes_again(self) -> bool:
        """In backward, to keep less. A checkpoint keeps nothing, and a tracer gets plain steps."""
        if internals.is_dynamo_compiling() or self.expert_ids.shape[-1] == 1:
            return False
        return not (checkpoints.is_checkpointed() or internals.is_observed())

    def _usual_gate(self, *inputs: Tensor) -> tuple[int, float | None] | None:
        """Where moe_gated.py can take the backward pass of all that follows the first product."""
        plain = self.down_bias is None and self.finish is None and 0 not in self.down.shape
        trains = internals.needs_gradient(inputs)
        return moe_gated.usual_gate(self.activation) if plain and trains else None


@operation(Experts)
def moe_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Callable[[Tensor], Tensor] = silu_and_mul,
    backend: str | None = None,
) -> Tensor:
    """Return for each token the weighted sum of its experts' MLPs. It follows autocast.

    Args:
        x: `[..., H]`.
        expert_ids: int64 or int32 `[..., k]`. An id that names no expert is skipped.
        weights: Their shape, in any of the three dtypes.
        gate_up: `[E, 2I, H]`, or a transposed view.
        down: `[E, H, I]`, or a transposed view.
        gate_up_bias: `[E, 2I]`.
        down_bias: `[E, H]`.
        activation: Any function from `[rows, 2I]` to `[rows, I]`.
    """
