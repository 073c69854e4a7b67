"""The rotary position embedding, in float32."""

import torch
from torch import Tensor

from fusenorm._native import norm
from fusenorm._native.rounding import rounded


def rotate(n: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    if interleaved:
        return torch.stack([-n[..., 1::2], n[..., ::2]], -1).flatten(-2)
    half = n.shape[-1] // 2
    return torch.cat([-n[..., half:], n[..., :half]], -1)


def normalised(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, early: torch.dtype
) -> Tensor:
    """RMSNorm, rounded to `x.dtype`. `early` is the dtype that it has before the weight."""
    n, _ = norm.normalise(x.float(), norm.RMS, eps)
    return rounded(norm.affine(n, weight, None, offset, 1.0, early), x.dtype)


def embed(n: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.shape[-1]
    cos, sin = (table.detach().float().unsqueeze(-2) for table in (cos, sin))
    turned = n[..., :width] * cos + rotate(n[..., :width], interleaved) * sin
    return turned if width == n.shape[-1] else torch.cat([turned, n[..., width:]], -1)
