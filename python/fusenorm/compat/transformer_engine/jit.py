"""The functions of `transformer_engine.pytorch.jit`.

GELU is the tanh form. Despite the underscores, nothing works in place.
"""

import torch
from torch import Tensor

import fusenorm
from fusenorm import _checks
from fusenorm._kernels.activation import ACTIVATION_BACKWARD
from fusenorm._kernels.cast import Cast
from fusenorm._kernels.norm import NORM, NORM_BACKWARD
from fusenorm._native.activation import GELU_TANH
from fusenorm._native.norm import L2

__all__ = [
    "bgrad_dgelu_fused",
    "bias_gelu_fused",
    "dgelu_fused_",
    "gelu_fused_",
    "l2normalization_backward_fused",
    "l2normalization_fused",
    "l2normalization_fwd_fused",
]


def gelu_fused_(x: Tensor) -> Tensor:
    """`gelu(x)`."""
    return fusenorm.bias_gelu(x)


def bias_gelu_fused(x: Tensor, bias: Tensor | None) -> Tensor:
    """`gelu(x + bias)`. An empty bias is none."""
    return fusenorm.bias_gelu(x, _unless_empty(bias))


def dgelu_fused_(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of x, given that of `gelu(x)`."""
    return bgrad_dgelu_fused(grad, x, None)[1]


def bgrad_dgelu_fused(grad: Tensor, x: Tensor, bias: Tensor | None) -> tuple[Tensor | None, Tensor]:
    """The gradients of the bias and of x, given that of `gelu(x + bias)`."""
    bias = _unless_empty(bias)
    _check_gradient(grad, x)
    _checks.per_column("bias", bias, x)
    dx, _, dbias = ACTIVATION_BACKWARD(
        grad, x, None, bias, GELU_TANH, False, None, True, False, True
    )
    return dbias, dx  # type: ignore[return-value]


def l2normalization_fused(x: Tensor, eps: float) -> Tensor:
    """`x / sqrt(sum(x * x) + eps)`."""
    return fusenorm.l2_norm(x, eps)


def l2normalization_fwd_fused(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """That, and the factor `r = 1 / sqrt(sum(x * x) + eps)` as float32 `[..., 1]`."""
    _checks.tensor("x", x)
    _checks.number("eps", eps, at_least=0)
    options = eps, None, 0.0, 1.0, False, True, x.dtype
    y, *_, r = NORM.operate(x, None, None, None, None, L2, *options, *Cast())
    return y, r


def l2normalization_backward_fused(grad: Tensor, x: Tensor, r: Tensor, eps: float) -> Tensor:
    """The gradient of x, given that of y and the r from the forward pass."""
    _check_gradient(grad, x)
    _checks.tensor("r", r, dtypes=(torch.float32,), shape=(*x.shape[:-1], 1), device=x.device)
    options = L2, eps, None, 0.0, 1.0, True, 1.0
    dx, *_ = NORM_BACKWARD(grad, None, x, None, None, None, r, *options, x.dtype, None, None, None)
    return dx  # type: ignore[return-value]


def _unless_empty(bias: Tensor | None) -> Tensor | None:
    return None if isinstance(bias, Tensor) and bias.numel() == 0 else bias


def _check_gradient(grad: Tensor, x: Tensor) -> None:
    _checks.tensor("x", x)
    _checks.tensor("grad", grad, shape=x.shape, device=x.device)
