"""One decoding step of a mixer, on a state whose address is in device memory.

The state is no argument, so one CUDA graph serves every cache. It is updated in place, and the
caller must keep it alive. A null address stands for a state of zeros that is not written.
"""

from typing import Annotated

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._dispatch.op import operation
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.record import Call, Named, Result, Role
from fusenorm._ops.mixers.sequences import check_axes

_Strided = Annotated[Tensor, Role.WHOLE, "constant"]
_Dense = Annotated[_Strided, "contiguous"]


class _Step(Call):
    """The core checks the sizes."""

    outputs = ("y",)

    def formula(self) -> Named:
        raise NotImplementedError(
            f"{self.name} finds its state by address, which plain PyTorch cannot do. It needs "
            "fusenorm's cuda or cpu back end."
        )


def _check_address(address: Tensor, x: Tensor) -> None:
    checks.tensor("address", address, dtypes=(torch.int64,), shape=(1,), device=x.device)


@kernel
class ConvStep(_Step):
    name = "conv_step"

    x: _Strided
    weight: _Strided
    bias: _Strided | None
    address: _Dense
    state_dtype: torch.dtype
    silu: bool

    def check(self) -> None:
        check_axes("x", self.x, "batch", "channels")
        checks.tensor("weight", self.weight, device=self.x.device)
        checks.per_column("bias", self.bias, self.x)
        checks.float_dtype("state_dtype", self.state_dtype)
        _check_address(self.address, self.x)

    def results(self) -> dict[str, Result]:
        return {"y": Result(Role.WHOLE, tuple(self.x.shape), self.x.dtype, differentiable=False)}


@kernel
class RecurrenceStep(_Step):
    name = "recurrence_step"

    q: _Strided
    k: _Strided
    v: _Strided
    g: _Strided
    address: _Dense
    beta: _Strided | None
    log_rates: _Strided | None
    bias: _Strided | None
    skip: _Strided | None
    normalize_qk: bool
    beta_is_logit: bool

    def check(self) -> None:
        check_axes("q", self.q, "batch", "heads", "width")
        check_axes("v", self.v, "batch", "heads", "width")
        _check_address(self.address, self.q)
        for name, tensor in self.tensors().items():
            checks.on_device(name, tensor, self.q.device)

    def results(self) -> dict[str, Result]:
        return {"y": Result(Role.WHOLE, tuple(self.v.shape), self.v.dtype, differentiable=False)}


@operation(ConvStep)
def conv_step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    address: Tensor,
    *,
    state_dtype: torch.dtype,
    silu: bool,
) -> Tensor:
    """Shift one token into the state, and convolve that.

    Args:
        x: `[B, C]`. The result is like it.
        weight: `[C, K]`, with K from 1 to 8.
        bias: `[C]`.
        address: One int64. It leads to the last K inputs, as contiguous `[B, C, K]`.
        state_dtype: Their dtype.
        silu: Whether to apply SiLU to the result.
    """


@operation(RecurrenceStep)
def recurrence_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    address: Tensor,
    *,
    beta: Tensor | None = None,
    log_rates: Tensor | None = None,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    normalize_qk: bool = False,
    beta_is_logit: bool = False,
) -> Tensor:
    """One token of `gated_delta_rule`, or without `beta` of Mamba2's scan, with their gates.

    With `dt = softplus(g + bias)`, the logarithm of the decay is `-exp(log_rates) * dt`. Without
    `log_rates` it is `g + bias`. The scan writes `v * dt`, and adds `skip * v` to its result.

    Args:
        q: `[B, Hk, Dk]`, with Dk up to 256. Each tensor may have any float dtype and any strides.
        k: The same shape.
        v: `[B, Hv, Dv]`, with Dv up to 256. The result is like it.
        g: `[B, Hv]`.
        address: One int64. It leads to the state, in contiguous float32: `[B, Hv, Dk, Dv]` for the
            delta rule, and `[B, Hv, Dv, Dk]` for the scan.
        beta: `[B, Hv]`.
        log_rates: `[Hv]`.
        bias: `[Hv]`.
        skip: `[Hv]`, for the scan.
        normalize_qk: For the delta rule, as in `gated_delta_rule`.
        beta_is_logit: Whether the sigmoid of `beta` is meant.
    """
