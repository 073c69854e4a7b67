"""The steps of a norm, in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from fusenorm._ops.shared.rounding import rounded, with_value
from fusenorm._torch import internals

RMS, LAYER, L2 = range(3)  # fusenorm::Norm


def combine(
    x: Tensor,
    x2: Tensor | None,
    residual: Tensor | None,
    x_scale: float | None,
    round_sum: bool,
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The row to normalise, and the new residual."""
    v = x.float()
    if x2 is not None:
        v = rounded(v + x2.float(), x.dtype)
    if x_scale is not None:
        v = rounded(v * x_scale, x.dtype)
    if residual is None:
        return v, None
    total = (v if gate is None else v * gate.float()) + residual.float()
    # A copy, so that the caller may change it without touching what autograd saved.
    new_residual = total.to(residual.dtype, copy=True)
    return rounded(total, residual.dtype) if round_sum else total, new_residual


def average(terms: Tensor, kind: int) -> Tensor:
    return terms.sum(-1, keepdim=True) if kind == L2 else terms.mean(-1, keepdim=True)


def normalise(
    v: Tensor, kind: int, eps: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The normalised row, and the factor r."""
    if kind == LAYER:
        v = v - average(v, kind)
    measured = v if variance_size is None else v[..., :variance_size]
    r = (average(measured * measured, kind) + eps).sqrt().reciprocal()
    return v * r, r


def affine(
    n: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    weight_offset: float,
    early_rounding: torch.dtype,
) -> Tensor:
    y = rounded(n, early_rounding)
    if weight is not None:
        factor = weight.float() + weight_offset if weight_offset else weight.float()
        # dweight uses the unrounded n.
        y = y * factor if y is n else with_value(n * factor, y * factor)
    return y if bias is None else y + bias.float()


def as_onnx_node(
    v: Tensor, kind: int, eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor | None:
    """`normalise` and `affine` in one ATen call, which ONNX's runtimes have a kernel for."""
    weight, bias = (None if t is None else t.float() for t in (weight, bias))
    if kind == LAYER:
        return functional.layer_norm(v, v.shape[-1:], weight, bias, eps)
    if kind == L2 or internals.is_jit_tracing():  # the older exporter has no RMSNorm
        return None
    y = functional.rms_norm(v, v.shape[-1:], weight, eps)
    return y if bias is None else y + bias


def through_norm(
    d: Tensor, n: Tensor, r: Tensor, weight: Tensor | None, weight_offset: float, kind: int
) -> Tensor:
    """The gradient of the row, for that of `affine`'s result."""
    g = d if weight is None else d * (weight.float() + weight_offset)
    dv = g - n * average(g * n, kind)
    return (dv - average(g, kind) if kind == LAYER else dv) * r
