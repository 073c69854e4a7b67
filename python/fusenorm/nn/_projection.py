"""A linear map that keeps what made its input, not the input itself.

A norm or an activation already saves its own input for backward. Running that cheap kernel again
there spares the memory of its output.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._base.formats import Fp8, Quantized
from fusenorm._ops.activation.functions import activation
from fusenorm._ops.cast.functions import quantize
from fusenorm._ops.norm import functions as norms
from fusenorm._ops.products import fp8 as _fp8_gemm
from fusenorm._torch import internals
from fusenorm.nn import _autocast


class NormStage(NamedTuple):
    rms: bool
    eps: float
    weight_offset: float

    def apply(self, x: Tensor, *affine: Any, quant: Fp8 | None = None) -> Any:
        function: Any = norms.rms_norm if self.rms else norms.layer_norm
        return function(x, *affine, eps=self.eps, weight_offset=self.weight_offset, quant=quant)

    def add_and_apply(self, x: Tensor, residual: Tensor, *affine: Any, quant: Fp8 | None) -> Any:
        function: Any = norms.add_rms_norm if self.rms else norms.add_layer_norm
        offset = self.weight_offset
        return function(x, residual, *affine, eps=self.eps, weight_offset=offset, quant=quant)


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

    value: Tensor | Quantized
    stage: Stage | None
    sources: tuple[Tensor, ...]

    @property
    def plain(self) -> Any:
        return self.value.unquantized if isinstance(self.value, Quantized) else self.value


def wanted_cast(keep_plain: bool = False) -> Fp8 | None:
    """The `quant=` for whatever feeds a projection. Autograd needs the plain result too."""
    if not _autocast.is_enabled():
        return None
    keep = keep_plain or internals.records_gradients()
    return _fp8_gemm.ACTIVATIONS_AND_PLAIN if keep else _fp8_gemm.ACTIVATIONS


def unstaged(x: Tensor) -> Staged:
    quant = wanted_cast()
    return Staged(x if quant is None else quantize(x, quant), None, (x,))


def project(
    x: Staged, weights: Sequence[Tensor], bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`x @ cat(weights).T + bias` for a matrix x, computed in `dtype`."""
    quantized = x.value if isinstance(x.value, Quantized) else None
    shape = sum([weight.shape[0] for weight in weights]), weights[0].shape[1]
    if quantized is not None and (shape[0] % _fp8_gemm.MULTIPLE or shape[1] % _fp8_gemm.MULTIPLE):
        expected = f"feature counts that are multiples of {_fp8_gemm.MULTIPLE}, for fp8_autocast"
        raise checks.wrong_value("weight", expected, f"shape {list(shape)}")
    # PyTorch's own product has every rule that `torch.func` needs.
    transformed = internals.in_forward_mode() or (
        torch.is_grad_enabled() and internals.is_transformed()
    )
    if transformed and quantized is not None:
        raise RuntimeError("fp8_autocast has no derivatives in forward mode or under torch.func")
    if transformed or not internals.records_gradients():
        return _multiply(x.plain, quantized, _joined(weights, dtype), bias)
    fp8 = (None, None) if quantized is None else (quantized.data, quantized.scale)
    sources = () if x.stage is None else x.sources
    function: Any = _Projection
    y: Tensor = function.apply(x.plain, bias, *fp8, x.stage, len(weights), *weights, *sources)
    return y


def _joined(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return (weights[0] if len(weights) == 1 else torch.cat(list(weights))).to(dtype)


def _multiply(
    x: Tensor, quantized: Quantized | None, weight: Tensor, bias: Tensor | None
) -> Tensor:
    bias = None if bias is None else bias.to(weight.dtype)
    if quantized is None:
        return torch.nn.functional.linear(x, weight, bias)
    y = _fp8_gemm.output(quantized, weight)
    return y if bias is None else y + bias


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        data: Any,
        scale: Any,
        stage: Stage | None,
        count: int,
        *weights_and_sources: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(*weights_and_sources, *([x] if stage is None else []))
        ctx.stage, ctx.count, ctx.fp8 = stage, count, data is not None
        ctx.bias_dtype = None if bias is None else bias.dtype
        quantized = None if data is None else Quantized(data, scale, _fp8_gemm.ACTIVATIONS)
        return _multiply(x, quantized, _joined(weights_and_sources[:count], x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        weights, sources = saved[: ctx.count], saved[ctx.count :]
        if ctx.fp8 and torch.is_grad_enabled():
            raise RuntimeError("a layer that ran under fp8_autocast has no second derivatives")
        dx = None
        dweights: list[Tensor | None] = [None] * ctx.count
        if wanted[0]:
            weight = _joined(weights, dy.dtype)
            dx = _fp8_gemm.input_gradient(dy, weight) if ctx.fp8 else dy @ weight
        if any(wanted[6 : 6 + ctx.count]):
            x = sources[0] if ctx.stage is None else ctx.stage.apply(*sources)
            whole = _fp8_gemm.weight_gradient(dy, x) if ctx.fp8 else dy.t() @ x
            parts = whole.split([weight.shape[0] for weight in weights])
            dweights = [part.to(weight.dtype) for part, weight in zip(parts, weights, strict=True)]
        dbias = dy.sum(0, dtype=torch.float32).to(ctx.bias_dtype) if wanted[1] else None
        # The sources get their gradients through x.
        unused = [None] * (0 if ctx.stage is None else len(sources))
        return dx, dbias, None, None, None, None, *dweights, *unused
