"""The provider "fusenorm" for vLLM's norms, for as long as its IR has providers.

vLLM requires each function here to repeat its native signature, names and annotations included.
"""

import torch
from torch import Tensor

import fusenorm
from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._dispatch.backends import gpu_has_kernels

PROVIDER = "fusenorm"


def register() -> None:
    """Add the provider. vLLM may call this more than once in a process."""
    try:
        from vllm.ir import ops
    except ImportError:
        return  # a vLLM from before providers, where nobody can ask for ours
    for name, function, supports in (
        ("rms_norm", rms_norm, supports_rms_norm),
        ("fused_add_rms_norm", fused_add_rms_norm, supports_fused_add_rms_norm),
    ):
        op = getattr(ops, name, None)
        if op is not None and PROVIDER not in op.impls:
            op.register_impl(PROVIDER, supported=True, supports_args=supports)(function)


def supports_rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    on_kernels = x.device.type == "cpu" or (x.is_cuda and gpu_has_kernels(x.device.index))
    # vLLM rounds to the weight's dtype before it multiplies; we can round to x's or not at all.
    fits = weight is None or (
        weight.dtype in (x.dtype, torch.float32) and weight.shape == x.shape[-1:]
    )
    return on_kernels and fits and x.dtype in FLOAT_DTYPES and variance_size is None


def supports_fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    alike = x_residual.dtype == x.dtype and x_residual.shape == x.shape
    return alike and supports_rms_norm(x, weight, epsilon, variance_size)


def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    early = weight is not None and weight.dtype == x.dtype
    return fusenorm.rms_norm(x, weight, epsilon, variance_size, round_before_weight=early)


def fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    early = weight is not None and weight.dtype == x.dtype
    return fusenorm.add_rms_norm(
        x, x_residual, weight, epsilon, round_before_weight=early, round_sum=False
    )
