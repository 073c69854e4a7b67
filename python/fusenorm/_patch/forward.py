"""How a module gets another `forward`.

It is an attribute of that one instance, so the class, the parameters and the hooks are untouched,
and `deepcopy` binds the copy's to the copy.
"""

import abc
import inspect
import types
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base import internals
from fusenorm._base.checkpoints import as_in_forward

Match = TypeVar("Match")

# Releases of transformers differ. A decorator on the original `forward` translates an older name.
CACHE_NAMES = ("cache", "past_key_values", "past_key_value")


class Patch(abc.ABC, Generic[Match]):
    """A fused `forward`. `match` is what the probe found, and prints as a line of the report."""

    def __init__(self, module: Module, match: Match) -> None:
        self.module: Any = module
        self.match = match
        self.names = parameter_names(module)
        self._adapt_to(type(module))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adapt_to(type(self.module))

    def _adapt_to(self, kind: type[Module]) -> None:
        # transformers checkpoints a layer in its `__call__`, or in newer releases in its `forward`.
        self.checkpoints = (
            hasattr(kind, "gradient_checkpointing") and kind.__call__ is Module.__call__
        )
        _keep_hub_kernels_off(kind)

    def __init_subclass__(cls) -> None:
        # torch.compile keeps only a few variants of one code object, so each kind gets its own.
        own = types.FunctionType(Patch.forward.__code__.replace(), globals())
        own.__module__, own.__qualname__ = cls.__module__, f"{cls.__qualname__}.forward"
        cls.forward = own  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        aliased = kwargs and any(name in kwargs and name not in self.names for name in CACHE_NAMES)
        module = self.module
        checkpoints = self.checkpoints and module.gradient_checkpointing and module.training
        if len(args) <= len(self.names) and not (aliased or checkpoints):
            named = dict(zip(self.names, args, strict=False))
            result = self.fused({**named, **kwargs})
            if result is not None:
                return result
        return type(module).forward(module, *args, **kwargs)

    @abc.abstractmethod
    def fused(self, arguments: dict[str, Any]) -> Any:
        """The result; or None, with nothing run, for a call that the match does not cover."""


class _UnlessPatched:
    def __init__(self, condition: Callable[[Module], bool] | None) -> None:
        self.condition = condition

    def __call__(self, module: Module) -> bool:
        return installed(module) is None and (self.condition is None or self.condition(module))


def _keep_hub_kernels_off(kind: Any) -> None:
    """On each `train()` and `eval()`, the `kernels` package sets or removes the `forward` of every
    module whose class has a hub tag, unless that class's condition declines."""
    condition = getattr(kind, "kernel_condition", None)
    if hasattr(kind, "kernel_layer_name") and not isinstance(condition, _UnlessPatched):
        kind.kernel_condition = _UnlessPatched(condition)


def parameters(module: Module) -> list[inspect.Parameter]:
    """Those of `forward` that have a place and a name, without `self`."""
    try:
        found = list(inspect.signature(type(module).forward).parameters.values())
    except (AttributeError, TypeError, ValueError):  # TorchScript's have no signature
        return []
    return [p for p in found[1:] if p.kind == p.POSITIONAL_OR_KEYWORD]


def parameter_names(module: Module) -> tuple[str, ...]:
    return tuple(parameter.name for parameter in parameters(module))


def _slot(module: Module) -> str:
    """Accelerate's device hooks wrap `forward`, and keep the real one under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def installed(module: Module) -> Patch[Any] | None:
    return _patch_in(vars(module).get(_slot(module)))


def _patch_in(forward: object) -> Patch[Any] | None:
    found = forward.__self__ if isinstance(forward, types.MethodType) else None
    return found if isinstance(found, Patch) else None


def is_replaced(module: Module) -> bool:
    """By anything but a hub kernel, whose place we take."""
    found = None if "_kernel_repo" in vars(module) else vars(module).get(_slot(module))
    return found is not None and getattr(found, "__func__", None) is not type(module).forward


def install(patch: Patch[Match]) -> Patch[Match]:
    # A bound method: with any other callable, torch.compile would compile each layer anew.
    vars(patch.module)[_slot(patch.module)] = patch.forward
    vars(patch.module).pop("_kernel_repo", None)
    return patch


def remove(module: Module) -> None:
    if installed(module) is None:
        return
    if _slot(module) == "forward":
        del vars(module)["forward"]
    else:
        vars(module)["_old_forward"] = type(module).forward.__get__(module)


def bypassable(module: Any, kind: type[Any]) -> Any:
    """The module's patch, if it is of this kind and nobody would notice a call being skipped."""
    found = _patch_in(module.forward)
    return found if isinstance(found, kind) and not has_hooks(module) else None


def has_hooks(module: Module) -> bool:
    return as_in_forward(internals.has_hooks(module))


def projected_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a linear layer answers x."""
    return torch.get_autocast_dtype(x.device.type) if internals.is_autocast(x) else x.dtype
