"""What both engines' plugins share: the opt-in, and the probe of an engine's layer.

A replacement takes a layer and its arguments. It returns None, with nothing run, for a call that is
the engine's own to serve.
"""

import copy
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fusenorm
from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._dispatch.backends import gpu_has_kernels
from fusenorm._dispatch.steering import unsteered

Layer = Any  # the engines' classes are not installed where this is type-checked
Result = Tensor | tuple[Tensor, Tensor] | None
Replacement = Callable[..., Result]

_verdicts: dict[object, bool] = {}


def is_wanted() -> bool:
    return os.environ.get("FUSENORM_LAYERS") == "1"


@functools.cache
def announce(engine: str) -> None:
    print(
        f"fusenorm {fusenorm.__version__} runs {engine}'s norms and activations.", file=sys.stderr
    )


@functools.cache
def warn(what: str) -> None:
    message = f"fusenorm does not know this release's {what}, which keeps its own code."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def takes(x: object, residual: Tensor | None = None) -> bool:
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES:
        return False
    alike = residual is None or (residual.dtype == x.dtype and residual.shape == x.shape)
    return alike and (x.device.type == "cpu" or (x.is_cuda and gpu_has_kernels(x.device.index)))


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    early: bool = False,
    offset: float = 0.0,
) -> Result:
    if not takes(x, residual):
        return None
    weight = None if weight is None else weight.detach()
    if residual is None:
        return fusenorm.rms_norm(x, weight, eps, round_before_weight=early, weight_offset=offset)
    return fusenorm.add_rms_norm(
        x, residual, weight, eps, round_sum=False, round_before_weight=early, weight_offset=offset
    )


def gemma_rms_norm(layer: Layer, x: Tensor, residual: Tensor | None = None) -> Result:
    return norm(x, residual, layer.weight, layer.variance_epsilon, offset=1.0)


def silu_and_mul(_: Layer, x: Tensor) -> Result:
    return fusenorm.silu_and_mul(x) if takes(x) else None


def gelu_and_mul(layer: Layer, x: Tensor) -> Result:
    forms: dict[str, Callable[[Tensor], Tensor]] = {
        "none": fusenorm.gelu_and_mul,
        "tanh": fusenorm.gelu_tanh_and_mul,
    }
    return forms[layer.approximate](x) if takes(x) else None


def agrees(layer: Layer, kind: type, ours: Replacement, name: str) -> bool:
    """Whether ours computes the layer's `forward_native`. Layers alike are probed once."""
    if type(layer) is not kind:
        return False  # a subclass has not finished its `__init__`, and may compute something else
    settings = [(k, v) for k, v in vars(layer).items() if type(v) in (bool, int, float, str)]
    key = type(layer), tuple(settings)
    if key not in _verdicts:
        try:
            with torch.no_grad(), unsteered():
                _compare(layer, ours)
            _verdicts[key] = True
        except Exception:  # whatever the engine's code has become, it must go on working
            _verdicts[key] = False
            warn(name)
    return _verdicts[key]


def _compare(layer: Layer, ours: Replacement) -> None:
    generator, twin = torch.Generator().manual_seed(0), copy.copy(layer)
    weight = getattr(layer, "weight", None)
    device = "cpu" if weight is None or weight.is_meta else weight.device

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    width = 64 if weight is None else weight.shape[-1]
    if weight is not None:
        vars(twin).update(_parameters={}, weight=random(width))
    for count in (1,) if weight is None else (1, 2):
        # Rows from where eps matters to where a clamp does.
        sizes = torch.tensor([[1e-3], [1.0], [30.0]], dtype=torch.float32, device=device)
        inputs = [sizes * random(3, width) for _ in range(count)]
        if (got := ours(twin, *inputs)) is not None:
            torch.testing.assert_close(got, twin.forward_native(*inputs), rtol=1e-4, atol=1e-4)
