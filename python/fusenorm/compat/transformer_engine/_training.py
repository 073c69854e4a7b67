"""Turning FP8 on, and checkpointing."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

import fusenorm
from fusenorm._base import checks
from fusenorm._ops.products import fp8 as _fp8_gemm
from fusenorm.compat.transformer_engine._arguments import supported
from fusenorm.compat.transformer_engine.common.recipe import Format

_T = TypeVar("_T")

# What our block scaling does. Transformer Engine's own recipe objects pass too.
_BLOCK_SCALING = {
    "fp8_format": Format.E4M3.name,
    "x_block_scaling_dim": 1,
    "w_block_scaling_dim": 2,
    "grad_block_scaling_dim": 1,
    "fp8_dpa": False,
    "fp8_mha": False,
    "backward_override": None,
}


def autocast(
    enabled: bool = True, calibrating: bool = False, recipe: object = None, **options: object
) -> AbstractContextManager[None]:
    """`fusenorm.fp8_autocast`. The recipe is None or a `Float8BlockScaling`."""
    supported({"calibrating": calibrating, **options}, ())
    if enabled:
        _check_recipe("recipe", recipe)
    return fusenorm.fp8_autocast(enabled)


def fp8_autocast(enabled: bool = True, **options: Any) -> AbstractContextManager[None]:
    """The older name of `autocast`, where the recipe is `fp8_recipe`."""
    recipe = options.pop("fp8_recipe", None)
    if enabled:
        _check_recipe("fp8_recipe", recipe)
    return autocast(enabled, **options)


def _check_recipe(name: str, recipe: object) -> None:
    if recipe is None:
        return
    if (kind := type(recipe).__name__) != "Float8BlockScaling":
        raise checks.wrong_value(name, "None or a Float8BlockScaling, which fusenorm has", kind)
    for setting, ours in _BLOCK_SCALING.items():
        value = getattr(recipe, setting, ours)
        if getattr(value, "name", value) != ours:
            raise checks.wrong_value(f"{name}.{setting}", str(ours), value)


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU multiplies in FP8 for us. Without that, FP8 works but is slower."""
    available = torch.cuda.is_available() and _fp8_gemm.gpu_has_fp8_gemm(None)
    return (available, "" if available else _fp8_gemm.REQUIREMENT) if return_reason else available


def checkpoint(function: Callable[..., _T], *args: object, **kwargs: Any) -> _T:
    """PyTorch's non-reentrant checkpoint, whose recomputation follows `autocast`."""
    parallel = ("distribute_saved_activations", "tp_group", "get_rng_state_tracker")
    supported({name: kwargs.pop(name) for name in parallel if name in kwargs}, ())
    kwargs["use_reentrant"] = False
    result: _T = torch.utils.checkpoint.checkpoint(function, *args, **kwargs)
    return result
