"""FlashInfer's norms and activations, whose signatures SGLang's kernels share.

As there, these are forward-only and take tensors that require gradients. `enable_pdl` is a
scheduling hint that we do not need: dependent launch is on wherever the GPU has it.
"""

from typing import Any

import torch
from torch import Tensor

import fusenorm
from fusenorm._base import checks
from fusenorm._base.formats import DATA_DTYPES, Fp8, Quantized

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "rmsnorm",
    "rmsnorm_quant",
    "silu_and_mul",
]


@torch.no_grad()
def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """RMSNorm over the last dimension."""
    return fusenorm.rms_norm(input, weight, eps, out=out)


@torch.no_grad()
def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """RMSNorm that multiplies by `1 + weight`."""
    return fusenorm.rms_norm(input, weight, eps, weight_offset=1.0, out=out)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """In place: `residual += input`, and input becomes the RMSNorm of the unrounded sum."""
    _add_in_place(input, residual, weight, eps, input)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`fused_add_rmsnorm` that multiplies by `1 + weight`."""
    _add_in_place(input, residual, weight, eps, input, weight_offset=1.0)


@torch.no_grad()
def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Write FP8 of `rmsnorm(input, weight) / scale` to `out`."""
    target = _fp8_target(out, scale)
    fusenorm.rms_norm(input, weight, eps, quant=target.spec, out=target)


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`residual += input`, and write FP8 of the sum's RMSNorm, divided by `scale`, to `out`."""
    _add_in_place(input, residual, weight, eps, _fp8_target(out, scale))


@torch.no_grad()
def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    """LayerNorm with weight `gemma` and bias `beta`."""
    return fusenorm.layer_norm(input, gemma, beta, eps)


@torch.no_grad()
def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """SiLU of the first half of each row, times the second half."""
    return fusenorm.silu_and_mul(input, out=out)


@torch.no_grad()
def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """As `silu_and_mul`, with the erf form of GELU."""
    return fusenorm.gelu_and_mul(input, out=out)


@torch.no_grad()
def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """As `silu_and_mul`, with the tanh form of GELU."""
    return fusenorm.gelu_tanh_and_mul(input, out=out)


@torch.no_grad()
def _add_in_place(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    out: Tensor | Quantized,
    weight_offset: float = 0.0,
) -> None:
    target: dict[str, Any] = {"out": out, "quant": out.spec if isinstance(out, Quantized) else None}
    fusenorm.add_rms_norm(
        x,
        residual,
        weight,
        eps,
        weight_offset=weight_offset,
        residual_out=residual,
        round_sum=False,
        **target,
    )


def _fp8_target(out: Tensor, scale: float | Tensor) -> Quantized:
    checks.tensor("out", out, dtypes=tuple(DATA_DTYPES.values()))
    if not isinstance(scale, Tensor):
        checks.number("scale", scale)
        scale = torch.full((1,), scale, dtype=torch.float32, device=out.device)
    spec = Fp8(format="e4m3" if out.dtype == torch.float8_e4m3fn else "e5m2", scale=scale)
    return Quantized(out, scale, spec)
