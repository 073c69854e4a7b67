"""The five norms, and their add alone."""

from typing import TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from fusenorm._base.formats import Cast, Quantized
from fusenorm._dispatch.op import operation
from fusenorm._ops.norm.formulas import L2, LAYER, RMS
from fusenorm._ops.norm.kernels import Add, Norm
from fusenorm._ops.norm.modulation import ModulatedNorm


# For the overloads, which tell type checkers that `quant` decides the type of y.
class _Options(TypedDict, total=False):
    x2: Tensor | None
    x_scale: float | None
    weight_offset: float
    round_before_weight: bool
    scale: Tensor | None
    shift: Tensor | None
    out_scale: float
    out_dtype: torch.dtype | None
    backend: str | None


class _AddOptions(_Options, total=False):
    residual_out: Tensor | None
    round_sum: bool
    gate: Tensor | None


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    variance_size: int | None = ...,
    *,
    bias: Tensor | None = ...,
    quant: None = None,
    out: Tensor | None = ...,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    variance_size: int | None = ...,
    *,
    bias: Tensor | None = ...,
    quant: Cast,
    out: Quantized | None = ...,
    **options: Unpack[_Options],
) -> Quantized: ...
@operation(ModulatedNorm, kind=RMS)
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    variance_size: int | None = None,
    *,
    bias: Tensor | None = None,
    x2: Tensor | None = None,
    x_scale: float | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
    quant: Cast | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Tensor | Quantized:
    """Return `x / sqrt(mean(x * x) + eps) * weight`, over the last dimension.

    Args:
        x: float32, float16 or bfloat16, of any rank and strides.
        weight: One value a column, in any of those dtypes.
        eps: Added to the mean of squares.
        variance_size: Take that mean over the first columns only. The `native` back end serves it.
        bias: Like `weight`; added after it.
        x2: Normalise `x + x2`.
        x_scale: Normalise `x * x_scale`. Excludes `x2`.
        weight_offset: Multiply by `weight + weight_offset`; 1.0 is Gemma.
        round_before_weight: Round to x's dtype before the weight, as Hugging Face's Llama does.
        scale: Multiply by `1 + scale`, after the bias. It is `[width]`, or has x's rank and width
            and other sizes that are 1 or x's; in any of the dtypes.
        shift: Like `scale`; added after it.
        out_scale: Multiply the result.
        out_dtype: The result's dtype, if not x's.
        quant: Return a `Quantized`. For inference, unless it has `keep_unquantized`.
        out: Write the result here and return it; may be x. For inference.
        backend: A back end's name. It is an error if that one cannot take the call.
    """


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: Cast,
    out: Quantized | None = ...,
    **options: Unpack[_Options],
) -> Quantized: ...
@operation(ModulatedNorm, kind=LAYER)
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    x2: Tensor | None = None,
    x_scale: float | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
    quant: Cast | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Tensor | Quantized:
    """Return `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last dimension.

    The options are those of `rms_norm`.
    """


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    bias: Tensor | None = ...,
    quant: None = None,
    out: Tensor | None = ...,
    **options: Unpack[_AddOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    bias: Tensor | None = ...,
    quant: Cast,
    out: Quantized | None = ...,
    **options: Unpack[_AddOptions],
) -> tuple[Quantized, Tensor]: ...
@operation(ModulatedNorm, kind=RMS, adds=True)
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    bias: Tensor | None = None,
    x2: Tensor | None = None,
    x_scale: float | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
    quant: Cast | None = None,
    out: Tensor | Quantized | None = None,
    residual_out: Tensor | None = None,
    round_sum: bool = True,
    gate: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor | Quantized, Tensor]:
    """Return `rms_norm(x + residual)` and the new residual `x + residual`.

    The options are those of `rms_norm`, and:

    Args:
        residual: x's shape, in x's dtype or float32. The new residual has its dtype.
        residual_out: Write the new residual here; may be `residual`. For inference.
        round_sum: Normalise the rounded sum, as an unfused add would, or else the float32 one.
        gate: Like `scale`. The new residual is `gated_add`'s.
    """


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    **options: Unpack[_AddOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: Cast,
    out: Quantized | None = ...,
    **options: Unpack[_AddOptions],
) -> tuple[Quantized, Tensor]: ...
@operation(ModulatedNorm, kind=LAYER, adds=True)
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    x2: Tensor | None = None,
    x_scale: float | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
    quant: Cast | None = None,
    out: Tensor | Quantized | None = None,
    residual_out: Tensor | None = None,
    round_sum: bool = True,
    gate: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor | Quantized, Tensor]:
    """Return `layer_norm(x + residual)` and the new residual. See `add_rms_norm` for options."""


@operation(Norm, kind=L2)
def l2_norm(
    x: Tensor, eps: float = 1e-6, *, out: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """Return `x / sqrt(sum(x * x) + eps)` over the last dimension. See `rms_norm` for options."""


@operation(Add)
def add(x: Tensor, residual: Tensor) -> Tensor:
    """The new residual of `add_rms_norm`, without the norm."""


@operation(Norm)
def norm_then_add(
    x: Tensor,
    shift: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: int,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    """`norm(x) + shift`, rounded once."""
