"""Norms fused with what follows them in a model. docs/numerics.md gives the rounding points."""

from typing import Any, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from fusenorm._families.gated_norm import GatedNorm
from fusenorm._families.rope import ROPES
from fusenorm._fp8 import Fp8, Quantized
from fusenorm._registry import Op


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    interleaved: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `n * cos + rotate(n) * sin` for q and for k, where n is each head's `rms_norm`.

    Args:
        q: `[..., heads, head_dim]`. A view into a packed QKV tensor is read where it lies.
        k: Like q, with any number of heads.
        q_weight: `[head_dim]`, or None for a norm without a weight.
        k_weight: The same for k.
        cos: `[..., rotary_dim]`, where `...` broadcasts to q's. Later columns are not rotated.
        sin: Like cos. Neither gets a gradient.
        eps: Added to the mean of squares.
        interleaved: Pair columns 2i and 2i + 1, not the two halves.
        weight_offset: Multiply by `weight + weight_offset`.
        round_before_weight: Round to q's dtype before the weight.
        backend: A back end's name. It is an error if that one cannot take the call.
    """
    call = (
        q,
        k,
        q_weight,
        k_weight,
        cos,
        sin,
        1,
        eps,
        weight_offset,
        round_before_weight,
        interleaved,
    )
    return QK_NORM_ROPE._dispatch(call, backend)  # type: ignore[no-any-return]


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
    quant: Fp8,
    **options: Unpack[_GateOptions],
) -> Quantized: ...
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    gate_first: bool = False,
    group: int | None = None,
    round_before_weight: bool = False,
    quant: Fp8 | None = None,
    backend: str | None = None,
) -> Any:
    """Return `rms_norm(x) * silu(gate)`, as in Qwen3-Next. The result has x's dtype.

    The other arguments are those of `rms_norm`.

    Args:
        gate: x's shape, in any of the three dtypes.
        gate_first: Return `rms_norm(x * silu(gate))`, as in Mamba2.
        group: Normalise slices of this width, which must divide x's. The weight spans them all.
    """
    call = (x, gate, weight, eps, gate_first, group, round_before_weight, quant)
    return GATED_RMS_NORM._dispatch(call, backend)


QK_NORM_ROPE = Op(qk_norm_rope, ROPES)
GATED_RMS_NORM = Op(gated_rms_norm, GatedNorm())
