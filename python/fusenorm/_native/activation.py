"""The activations, in float32."""

import math

import torch
from torch import Tensor

SILU, GELU, GELU_TANH, RELU, RELU_SQUARED = range(5)  # fusenorm::Activation

# Past this both GELUs' gates are exactly 0 or 1. PyTorch's own GELUs overflow to NaN far out.
_SATURATION = 15.0


def _function(x: Tensor, kind: int) -> Tensor:
    if kind == SILU:
        return torch.nn.functional.silu(x)
    if kind in (RELU, RELU_SQUARED):
        return x.relu() if kind == RELU else x.relu().square()
    near = _clamp(x, -_SATURATION, _SATURATION)
    if kind == GELU:
        gate = 0.5 * torch.erfc(near * -math.sqrt(0.5))
    else:
        gate = torch.sigmoid(math.sqrt(8 / math.pi) * (near + 0.044715 * near * near * near))
    # The product with a saturated gate is taken apart, or its gradient could be inf * 0.
    return torch.where(x > _SATURATION, x, near * gate)


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    """Passes the gradient at the boundaries, as not every release of `torch.clamp` does."""
    return torch.where(x > high, high, torch.where(x < low, low, x))


def activate(
    x: Tensor, up: Tensor | None, bias: Tensor | None, kind: int, gated: bool, limit: float | None
) -> Tensor:
    x = x.float()
    if not gated:
        return _function(x if bias is None else x + bias.float(), kind)
    if up is None:
        half = x.shape[-1] // 2
        x, up = x[..., :half], x[..., half:]
    up = up.float()
    if limit is not None:
        x, up = _clamp(x, -math.inf, limit), _clamp(up, -limit, limit)
    return _function(x, kind) * up
