"""Registers operators in `torch.ops.fusenorm`."""

from collections.abc import Callable
from typing import Any

import torch

from fusenorm import _torch

Function = Callable[..., Any]

_DEVICES = ("CPU", "CUDA")
_LIBRARY = torch.library.Library("fusenorm", "DEF")


def define_operator(schema: str, real: Function, fake: Function) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    for device in _DEVICES:
        _LIBRARY.impl(name, real, device)
    torch.library.register_fake(f"fusenorm::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.fusenorm, name).default


def register_vmap(operator: Any, rule: Function) -> None:
    torch.library.register_vmap(operator, rule, lib=_LIBRARY)


def register_autograd(
    operator: Any, real: Function, backward: Function, setup_context: Function
) -> None:
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_LIBRARY)
    for device in _DEVICES:
        _bypass_idle_autograd(operator, real, device)


def _bypass_idle_autograd(operator: Any, real: Function, device: str) -> None:
    """Compiled graphs run without gradients, yet each call passes the operator's autograd kernel.

    PyTorch's sends the arguments from Python through the dispatcher a second time. Where that could
    only end in `real`, this calls it at once.
    """
    key, backend = f"Autograd{device}", getattr(torch.DispatchKey, device)
    general = torch.library.get_kernel(operator, key)

    def kernel(keys: Any, *values: Any) -> Any:
        if torch.is_grad_enabled() or _torch.key_below_autograd(keys) != backend:
            return general.call_boxed(keys, *values)
        return real(*values)

    _LIBRARY.impl(operator, kernel, key, with_keyset=True)
