"""The TileLang norm and cast of cann_ops_tilelang and TileKernels. As there, forward-only."""

from typing import Any

import torch
from torch import Tensor

import fusenorm
from fusenorm._base import checks
from fusenorm._base.formats import Fp8, Layout, Quantized
from fusenorm._base.scales import round_up

__all__ = ["layer_norm_fn", "per_token_cast"]


@torch.no_grad()
def layer_norm_fn(
    x: Tensor | tuple[Tensor, Tensor] | tuple[Tensor, float],
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    is_rms_norm: bool = False,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    fmt: str = "",
    num_per_channels: int = 0,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    return_bf16: bool = False,
    out_scale: float = 1.0,
    down_cast_before_norm: bool = False,
) -> Any:
    """LayerNorm or RMSNorm of x, of `x[0] + x[1]`, or of `x[0]` times the float `x[1]`.

    It returns y, or `(data, scale)` with `fmt="e4m3"`. `return_bf16` makes that
    `(that, y in bfloat16)`, and a residual makes that `(that, new_residual)`.
    """
    x, options = _terms(x)
    scales = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    if fmt == "":
        if num_per_channels != 0:
            raise checks.wrong_value("num_per_channels", "0 without fmt", num_per_channels)
        options["out_dtype"] = (
            out.dtype if isinstance(out, Tensor) and out.dtype != x.dtype else None
        )
    elif out is not None:
        raise checks.wrong_value("out", "None, since fmt is given", "a tensor")
    else:
        options["quant"] = _spec(x, fmt, num_per_channels, *scales, keep=return_bf16)
    if residual is None and residual_out is not None:
        raise checks.wrong_value("residual_out", "None without a residual", "a tensor")

    if residual is not None:
        options.update(
            residual=residual, residual_out=residual_out, round_sum=down_cast_before_norm
        )
    norm = _NORMS[bool(is_rms_norm)][residual is not None]
    result = norm(x, weight=weight, bias=bias, eps=eps, out_scale=out_scale, out=out, **options)

    y, new_residual = (result, None) if residual is None else result
    returned = _pair(y) if isinstance(y, Quantized) else y
    if return_bf16:
        returned = returned, (y if fmt == "" else y.unquantized).to(torch.bfloat16)
    return returned if residual is None else (returned, new_residual)


@torch.no_grad()
def per_token_cast(
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    x_block_size: tuple[int, int] | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `(data, scale)`, with a scale for each `num_per_channels` columns of a row."""
    if x_block_size is not None:
        expected = "None, since input that is already quantised is not supported"
        raise checks.wrong_value("x_block_size", expected, x_block_size)
    checks.tensor("x", x)
    scales = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    return _pair(fusenorm.quantize(x, _spec(x, fmt, num_per_channels, *scales)))


# Each without and with a residual.
_NORMS: Any = (
    (fusenorm.layer_norm, fusenorm.add_layer_norm),
    (fusenorm.rms_norm, fusenorm.add_rms_norm),
)


def _terms(x: Any) -> tuple[Tensor, dict[str, Any]]:
    options = {}
    if isinstance(x, tuple) and len(x) == 2:
        x, second = x
        options["x2" if isinstance(second, Tensor) else "x_scale"] = second
    checks.tensor("x", x)
    return x, options


def _spec(
    x: Tensor,
    fmt: str,
    group: int,
    column_major: bool,
    round_sf: bool,
    packed: bool,
    keep: bool = False,
) -> Fp8:
    checks.one_of("fmt", fmt, str, ("e4m3",))
    whole_row = group == x.shape[-1] and group not in (32, 64, 128)
    if not whole_row and group not in (32, 64, 128):
        raise checks.wrong_value("num_per_channels", "32, 64, 128 or x's width", group)
    if packed and not (column_major and round_sf):
        expected = "False, unless use_tma_aligned_col_major_sf and round_sf are set"
        raise checks.wrong_value("use_packed_ue8m0", expected, packed)
    layout: Layout = "packed_ue8m0" if packed else "column_aligned" if column_major else "row"
    return Fp8(
        None if whole_row else group, power_of_two=round_sf, layout=layout, keep_unquantized=keep
    )


def _pair(quantized: Quantized) -> tuple[Tensor, Tensor]:
    """With batch dimensions, column-major scales are one aligned matrix for each batch entry."""
    data, scale = quantized.data, quantized.scale
    if quantized.spec.layout == "row" or data.dim() <= 2:
        return data, scale
    *batch, tokens, _ = data.shape
    padding = 1.0 if scale.dtype == torch.float32 else 0
    matrices = scale.new_full((*batch, scale.shape[1], round_up(tokens, 4)), padding)
    return data, matrices.mT[..., :tokens, :].copy_(scale.unflatten(0, data.shape[:-1]))
