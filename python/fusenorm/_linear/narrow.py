"""A linear layer's three products in FP8 with row scales, for `patch`.

    y = x W^T      dx = dy W      dW = dy^T x

Each tensor is a factor twice: once by its rows and once by its columns. The first cast finds the
second one's scales, unless the kernel that wrote the tensor found both. No cast of a weight
outlives its product, so none can go stale.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm._dispatch.steering import note
from fusenorm._linear import handover
from fusenorm._linear.matmuls import Layer, as_rows, cast
from fusenorm._linear.sharing import InputGradient
from fusenorm._ops.activation.functions import GATED
from fusenorm._ops.products.fp8_by_rows import (
    Factor,
    Scales,
    by_both,
    by_columns,
    by_rows,
    gated_backward,
    product,
)
from fusenorm._torch import checkpoints, internals


class Input(NamedTuple):
    """What the layers of one input share.

    Attributes:
        column_scale: If any weight trains.
        transposed: The data for that scale, if the backward pass keeps it in place of x.
        gating: The kind of gated activation that x is, if its backward pass is `gated_gradients`.
    """

    rows: Factor
    column_scale: Tensor | None
    transposed: Tensor | None
    gating: int | None = None


class Notes(NamedTuple):
    """A layer's, for its backward pass."""

    dtype: torch.dtype  # of the weight
    keeps_transposed: bool
    gating: int | None


def input_of(x: Tensor, rows: Tensor, layers: Sequence[Layer], trains: bool, free: bool) -> Input:
    """With `free`, keeping x costs nothing: it is computed again."""
    trains = trains and any(isinstance(w, Tensor) and w.requires_grad for w, _, _, _ in layers)
    # An adapter's gradient needs x as it is.
    if not trains or free or _is_kept_anyway(x) or any(up is not None for _, _, _, up in layers):
        return Input(*by_rows(rows, trains), None)
    factor, columns = by_both(rows)
    return Input(factor, columns.scale, columns.data)


def gated_input(gate: Tensor, up: Tensor, kind: int) -> Input:
    """For a weight that trains. The activation's result is never written in 16 bits."""
    note(GATED[kind].__name__, gate.device.type, gate, up)
    # Hooks on saved tensors give back other tensors, which do not show gate's and up's own hooks.
    gating = None if checkpoints.has_hooks() else kind
    return Input(*by_rows(as_rows(gate), True, as_rows(up), kind), None, gating)


def weight_of(weight: Tensor, dtype: torch.dtype, columns: bool) -> tuple[Factor, Tensor | None]:
    """A float32 weight is first rounded as autocast would round it.

    That hides the first small updates of weights that were stored in 16 bits. Without it, FP8
    would see those sooner than 16 bits do, and the two runs' losses would part.
    """
    return by_rows(weight, columns, rounding=dtype if weight.dtype == torch.float32 else None)


def _is_kept_anyway(x: Tensor) -> bool:
    """Attention keeps its result, so an FP8 copy would only add to the memory."""
    maker = internals.base_of(x).grad_fn
    return maker is not None and "Attention" in maker.name()


def output(
    x: Factor,
    weight: Factor,
    shape: torch.Size,
    dtype: torch.dtype,
    bias: Tensor | None,
    low: Tensor | None,
    up: Tensor | None,
    watched: bool,
) -> Tensor:
    """`x W^T + b + low B^T`, for an input of that shape."""
    y = _cut(product(x, weight, dtype, bias if bias is None else cast(bias, dtype)), shape)
    if low is not None and up is not None:
        y = y.addmm(low, up.t()) if watched else y.addmm_(low, up.t())
    # An autograd function's result may be changed in place only if it is no view.
    return y.view(*shape[:-1], y.shape[1]).data


def backward(
    dy: Tensor,
    known: Scales | None,
    dx: InputGradient | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    wants_weight: bool,
) -> Factor | None:
    """Adds the layer's part to dx. If the weight's gradient is wanted, returns `dy.T` for that."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a layer that ran in FP8 has no second derivatives: call fusenorm.patch(model) without"
            " fp8=True"
        )
    if dx is None:
        return by_columns(dy, None if known is None else known[1]) if wants_weight else None
    rows, columns = by_both(dy, known) if wants_weight else (by_rows(dy, False)[0], None)
    part = _cut(product(rows, by_columns(weight, weight_scale), dy.dtype), dy.shape)
    if dx.total is not None and not internals.is_observed():
        dx.total.add_(part)
    else:
        dx.add_whole(part)
    return columns


def gated_gradients(
    node: Any, dx: InputGradient, dy: Tensor, sources: Sequence[Tensor], kind: int, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of gate and up, for dy, the activation's. `dx` gets the activation's columns."""
    gate, up = sources
    dgate, dup, dx.columns, scales = gated_backward(
        as_rows(gate), as_rows(up), as_rows(dy), kind, scale
    )
    dgate, dup = dgate.view_as(dy), dup.view_as(dy)
    if not internals.is_observed():
        handover.leave(node, gate, dgate, scales[0])
        handover.leave(node, up, dup, scales[1])
    return dgate, dup


def weight_gradient(
    dy: Factor, dx: InputGradient, notes: Notes, kept: Tensor, scale: Tensor
) -> Tensor:
    """`kept` is the input's transposed data, or its rows. Siblings cast those once."""
    if not dx.waiting:  # a recipe has pulled that sum back, and its memory can serve the cast
        dx.total = None
    if dx.columns is None:
        dx.columns = Factor(kept, scale) if notes.keeps_transposed else by_columns(kept, scale)
    return product(dy, dx.columns, notes.dtype, long=True)


def _cut(padded: Tensor, shape: torch.Size) -> Tensor:
    rows = shape[:-1].numel()
    return padded if padded.shape[0] == rows else padded[:rows]
