"""The functions of `transformer_engine.pytorch.jit`.

GELU is the tanh form. Despite the underscores, nothing works in place.
"""

import torch
from torch import Tensor

import fusenorm
from fusenorm._base import checks
from fusenorm._dispatch.record import Named, Route
from fusenorm._dispatch.routes import planned
from fusenorm._ops.activation.kernels import GELU_TANH, ActivationGradients
from fusenorm._ops.norm.formulas import L2
from fusenorm._ops.norm.kernels import Norm, NormGradients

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
    return _gelu_gradients(grad, x, _unless_empty(bias))


def l2normalization_fused(x: Tensor, eps: float) -> Tensor:
    """`x / sqrt(sum(x * x) + eps)`."""
    return fusenorm.l2_norm(x, eps)


def l2normalization_fwd_fused(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """That, and the factor `r = 1 / sqrt(sum(x * x) + eps)` as float32 `[..., 1]`."""
    return _l2_norm(x, eps)


def l2normalization_backward_fused(grad: Tensor, x: Tensor, r: Tensor, eps: float) -> Tensor:
    """The gradient of x, given that of y and the r from the forward pass."""
    return _l2_gradient(grad, x, r, eps)


@planned
def _gelu_gradients(
    route: Route, grad: Tensor, x: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, Tensor]:
    _check_gradient(grad, x)
    checks.per_column("bias", bias, x)
    call = ActivationGradients(
        dy=grad, x=x, bias=bias, kind=GELU_TANH, gated=False, want_dx=True, want_dbias=True
    )
    gradients = route.launch(call, {})
    return gradients.get("dbias"), gradients["dx"]


class _NormWithFactor(Norm):
    for_backward = ()  # type: ignore[assignment]

    def formula(self) -> Named:
        squares = self.x.float().square().sum(-1, keepdim=True)
        return super().formula() | {"statistics": (squares + self.eps).rsqrt()}


@planned
def _l2_norm(route: Route, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    call = _NormWithFactor(x=x, kind=L2, eps=eps)
    call.check()
    outputs = route.launch(call, {})
    return outputs["y"], outputs["statistics"]


@planned
def _l2_gradient(route: Route, grad: Tensor, x: Tensor, r: Tensor, eps: float) -> Tensor:
    _check_gradient(grad, x)
    checks.tensor("r", r, dtypes=(torch.float32,), shape=(*x.shape[:-1], 1), device=x.device)
    call = NormGradients(dy=grad, x=x, statistics=r, kind=L2, eps=eps, dx_dtype=x.dtype)
    return route.launch(call, {})["dx"]


def _unless_empty(bias: Tensor | None) -> Tensor | None:
    return None if isinstance(bias, Tensor) and bias.numel() == 0 else bias


def _check_gradient(grad: Tensor, x: Tensor) -> None:
    checks.tensor("x", x)
    checks.tensor("grad", grad, shape=x.shape, device=x.device)
