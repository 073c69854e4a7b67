"""The layers' norms and activations, as inputs of the linear step.

A norm or an activation already saves its own input for backward. Running that cheap kernel again
there spares the memory of its output.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._base.formats import Fp8, Quantized
from fusenorm._linear import matmuls, step
from fusenorm._linear.step import Recipe, Step
from fusenorm._ops.activation.functions import activation
from fusenorm._ops.cast.functions import quantize
from fusenorm._ops.norm import functions as norms
from fusenorm._ops.products import fp8
from fusenorm._torch import internals
from fusenorm.nn import _autocast

_Value = Tensor | Quantized
# By whether it is an RMSNorm.
_NORMS: dict[bool, Callable[..., _Value]] = {False: norms.layer_norm, True: norms.rms_norm}
_ADD_NORMS: dict[bool, Callable[..., tuple[_Value, Tensor]]] = {
    False: norms.add_layer_norm,
    True: norms.add_rms_norm,
}


class NormStage(NamedTuple):
    rms: bool
    eps: float
    weight_offset: float

    def apply(self, x: Tensor, *affine: Tensor | None, quant: Fp8 | None = None) -> Any:
        """The result is a tensor unless there is `quant`."""
        rms, eps, offset = self
        return _NORMS[rms](x, *affine, eps=eps, weight_offset=offset, quant=quant)

    def add_and_apply(
        self, x: Tensor, residual: Tensor, *affine: Tensor | None, quant: Fp8 | None
    ) -> tuple[_Value, Tensor]:
        rms, eps, offset = self
        return _ADD_NORMS[rms](x, residual, *affine, eps=eps, weight_offset=offset, quant=quant)


class ActivationStage(NamedTuple):
    kind: int
    gated: bool
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def apply(self, x: Tensor, *, quant: Fp8 | None = None) -> Any:
        kind, gated, alpha, limit, offset = self
        return activation(x, kind, gated, alpha=alpha, limit=limit, up_offset=offset, quant=quant)


Stage = NormStage | ActivationStage


class Staged(NamedTuple):
    """A projection's input: `stage.apply(*sources)`, or without a stage the only source."""

    value: _Value
    stage: Stage | None
    sources: tuple[Tensor, ...]

    @property
    def plain(self) -> Tensor:
        """Without a plain result, which only autograd needs, this is the FP8 data."""
        if not isinstance(self.value, Quantized):
            return self.value
        return self.value.data if self.value.unquantized is None else self.value.unquantized


def wanted_cast(keep_plain: bool = False) -> Fp8 | None:
    """The `quant=` for whatever feeds a projection. Autograd needs the plain result too."""
    if not _autocast.is_enabled():
        return None
    keep = keep_plain or internals.records_gradients()
    return fp8.ACTIVATIONS_AND_PLAIN if keep else fp8.ACTIVATIONS


def unstaged(x: Tensor) -> Staged:
    quant = wanted_cast()
    return Staged(x if quant is None else quantize(x, quant), None, (x,))


def project(
    x: Staged, weights: Sequence[Tensor], bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`x @ cat(weights).T + bias` for a matrix x, computed in `dtype`."""
    quantized = x.value if isinstance(x.value, Quantized) else None
    shape = sum([weight.shape[0] for weight in weights]), weights[0].shape[1]
    if quantized is not None and (shape[0] % fp8.MULTIPLE or shape[1] % fp8.MULTIPLE):
        expected = f"feature counts that are multiples of {fp8.MULTIPLE}, for fp8_autocast"
        raise checks.wrong_value("weight", expected, f"shape {list(shape)}")
    # PyTorch's own product has every rule that `torch.func` and `torch.jit.trace` need.
    transformed = internals.in_forward_mode() or (
        torch.is_grad_enabled() and (internals.is_transformed() or internals.is_jit_tracing())
    )
    if transformed and quantized is not None:
        raise RuntimeError(
            "fp8_autocast has no derivatives in forward mode or under torch.func or torch.jit.trace"
        )
    rows, weight = x.plain, matmuls.joined(weights)
    if transformed or not internals.records_gradients():
        weight, bias = matmuls.cast(weight, dtype), matmuls.cast(bias, dtype)
        return matmuls.output(rows, weight, bias, quantized=quantized)
    sources = internals.savable(x.sources)
    rows, recipe = (sources[0], None) if x.stage is None else (rows, Recipe(x.stage.apply, sources))
    way = Step(dtype, None, recipe, quantized, weights)
    return step.run(way, rows, [(weight, bias, None, None)])[0]
