"""Calls that no plan serves as they come: those with many dimensions, or with misplaced scales."""

import math

from torch import Tensor

from fusenorm._base import checks
from fusenorm._dispatch.plans import MOST_STRIDES
from fusenorm._dispatch.record import BROADCAST, PER_ROW, Call, Named, Role
from fusenorm._torch import internals


def launch(call: Call) -> Named:
    """The call's outputs, in new tensors, by way of a call that has a plan."""
    x, roles = call.first(), call.roles()
    tokens = x.shape[: -call.token_rank]
    fields = call.tensors()
    for name, tensor in fields.items():
        if not internals.is_plain(tensor.as_subclass(Tensor)):
            raise checks.wrong_value(name, f"a dense tensor on {x.device}", "another kind")
    rows = {
        name: tensor.expand(*tokens, -1) if roles[name] in BROADCAST else tensor
        for name, tensor in fields.items()
        if roles[name] in PER_ROW
    }
    merged = _merged(tokens, list(rows.values()))
    if len(merged) + call.token_rank - 1 > MOST_STRIDES:
        merged = [math.prod(tokens)]
    flat = call.replaced(
        **{n: t.reshape(*merged, *t.shape[len(tokens) :]) for n, t in rows.items()}
    )
    # Moving or cloning scales keeps their values, but not always their strides or padding.
    for name, layout in flat.buffers().items():
        setattr(flat, name, layout.empty(x).copy_(getattr(flat, name)))

    outputs = call.named(call.operator(*[getattr(flat, name) for name in call.names]))
    return {
        name: internals.reshaped(outputs[name], result.shape)
        if result.layout is None or result.role is Role.ROWS
        else outputs[name]
        for name, result in call.results().items()
    }


def _merged(sizes: tuple[int, ...], tensors: list[Tensor]) -> list[int]:
    """The fewest leading dimensions that all the tensors can be viewed with."""
    merged: list[int] = []
    previous = None
    for axis, size in enumerate(sizes):
        if size == 1:
            continue
        if previous is not None and all(
            t.stride(previous) == t.stride(axis) * size for t in tensors
        ):
            merged[-1] *= size
        else:
            merged.append(size)
        previous = axis
    return merged or [1]
