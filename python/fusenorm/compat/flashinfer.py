"""FlashInfer's norms and activations, whose signatures SGLang's kernels share.

As there, these are forward-only and take tensors that require gradients. `enable_pdl` is a
scheduling hint that we do not need: dependent launch is on wherever the GPU has it.
"""

import sys
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

import fusenorm
from fusenorm._base import checks
from fusenorm._base.formats import DATA_DTYPES, Fp8, Quantized

__all__ = [
    "activation",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_fp8_block_quant",
    "fused_add_rmsnorm_quant",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "layernorm_quant",
    "mxfp8_quantize",
    "norm",
    "rmsnorm",
    "rmsnorm_quant",
    "silu_and_mul",
]

# Its submodules have the same names as its top level.
norm = activation = sys.modules[__name__]
sys.modules[f"{__name__}.norm"] = sys.modules[f"{__name__}.activation"] = norm

_MX_BLOCK = 32
_MX_FLOOR = 19  # the exponent byte that the least `min_amax` gives


@torch.no_grad()
def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
) -> Tensor:
    """RMSNorm over the last dimension."""
    checks.one_of("backend", backend, str, ("auto",))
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


def fused_add_rmsnorm_fp8_block_quant(
    out: Tensor,
    block_scale: Tensor,
    normed_out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`residual += input`. The sum's RMSNorm goes to `normed_out`, and as e4m3 to `out`.

    `block_scale` is `[width / 128, rows rounded up to 4]`, with a scale for each 128 columns.
    """
    checks.tensor("input", input)
    if input.dim() != 2:
        raise checks.wrong_value("input", "2 dimensions", list(input.shape))
    rows, width = input.shape
    shape = -(-width // 128), -(-rows // 4) * 4
    checks.tensor("block_scale", block_scale, dtypes=(torch.float32,), shape=shape)
    spec = Fp8(128, layout="column_aligned", keep_unquantized=True)
    target = Quantized(out, block_scale.t()[:rows], spec, normed_out)
    _add_in_place(input, residual, weight, eps, target)


@torch.no_grad()
def layernorm_quant(
    out: Tensor,
    input: Tensor,
    gemma: Tensor,
    beta: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Write FP8 of `layernorm(input, gemma, beta) / scale` to `out`."""
    target = _fp8_target(out, scale)
    fusenorm.layer_norm(input, gemma, beta, eps, quant=target.spec, out=target)


@torch.no_grad()
def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """e4m3 with zeros up to a width that `alignment` divides, and flat exponent bytes."""
    checks.tensor("input", input)
    checks.one_of("backend", backend, str, ("auto",))
    checks.size("alignment", alignment)
    for name, size in (("input", input.shape[-1]), ("alignment", alignment)):
        if size % _MX_BLOCK:
            raise checks.wrong_value(name, f"a width that is a multiple of {_MX_BLOCK}", size)
    missing = -input.shape[-1] % alignment
    layout: Literal["mx", "row"] = "mx" if is_sf_swizzled_layout else "row"
    spec = Fp8(_MX_BLOCK, power_of_two=True, layout=layout, min_amax=1e-30)
    result = fusenorm.quantize(pad(input, (0, missing)) if missing else input, spec)
    if is_sf_swizzled_layout:
        exponents = result.scale.view(torch.uint8)
    else:
        exponents = (result.scale.view(torch.int32) >> 23).to(torch.uint8).flatten()
    return result.data, exponents.masked_fill_(exponents == _MX_FLOOR, 0)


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
    scale = scale.to(out.device, torch.float32)
    spec = Fp8(format="e4m3" if out.dtype == torch.float8_e4m3fn else "e5m2", scale=scale)
    return Quantized(out, scale, spec)
