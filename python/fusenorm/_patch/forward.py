"""How a module gets another `forward`, and keeps it.

All that changes are attributes of that one instance, so the class, the parameters and the hooks are
untouched. The patch itself holds no module: those that probed alike share one.
"""

import abc
import functools
import inspect
import warnings
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch.nn import Module

from fusenorm._patch.calling import has_hooks
from fusenorm._patch.wrappers import function_of, places
from fusenorm._torch import internals

_MARK = "_fusenorm"
_COPYING = ("__reduce_ex__", "_replicate_for_data_parallel")


class Patch(abc.ABC):
    def __init__(self, original: Any) -> None:
        self.original = original
        self.forward = _entrance(original)

    @abc.abstractmethod
    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def __deepcopy__(self, _: object) -> "Patch":
        return self

    def __reduce__(self) -> Any:
        """A pickle may be loaded beside other source, so its modules are examined anew."""
        return type(None), ()


class Leaf(Patch):
    """Takes the place of a whole `forward` of so many tensors."""

    def __init__(self, kind: type[Module], inputs: int) -> None:
        super().__init__(kind.forward)
        self._names = tuple(parameter.name for parameter in parameters(kind))[:inputs]

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = [*args, *[kwargs[name] for name in self._names[len(args) :] if name in kwargs]]
        complete = len(inputs) == len(args) + len(kwargs) == len(self._names)
        result = self.fused(module, *inputs) if complete else None
        return type(module).forward(module, *args, **kwargs) if result is None else result

    @abc.abstractmethod
    def fused(self, module: Any, /, *inputs: Any) -> Any:
        """The result; or None, with nothing run, for a call that the probe did not cover."""


def _enter(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Other code may have wrapped this, and still calls it after `unpatch`.
    patch = module.__dict__.get(_MARK)
    if patch is None:
        return type(module).forward(module, *args, **kwargs)
    return patch.run(module, args, kwargs)


@functools.cache
def _entrance(original: Any) -> FunctionType:
    # torch.compile keeps only a few variants of one code object, so each class gets its own.
    function: Any = FunctionType(_enter.__code__.replace(co_name="forward"), globals())
    # No `__wrapped__`: Accelerate follows that to the end when it takes its own wrapper off.
    function.__signature__, function.__doc__ = inspect.signature(original), original.__doc__
    function.__qualname__ = getattr(original, "__qualname__", "forward")
    return function  # type: ignore[no-any-return]


def installed(module: Any) -> Any:
    """A wrapper's `getattr` would find the patch of what it wraps."""
    return None if module is None else module.__dict__.get(_MARK)


def install(module: Module, patch: Patch) -> None:
    fields = vars(module)
    if (slot := _slot(module)) is not None:
        # A bound method: with any other callable, torch.compile would compile each layer anew.
        slot[0][slot[1]] = MethodType(patch.forward, module)
    fields.pop("_kernel_repo", None)
    fields[_MARK] = patch
    fields.update(
        zip(_COPYING, (MethodType(f, module) for f in (_reduce, _replicate)), strict=True)
    )
    _keep_hub_kernels_off(type(module))


def remove(module: Module) -> None:
    fields, slot = vars(module), _slot(module)
    for name in (_MARK, *_COPYING) if _MARK in fields else ():
        del fields[name]
    if slot is not None and _is_ours(slot[0].get(slot[1])):
        slot[0][slot[1]] = MethodType(type(module).forward, module)
        if slot[0] is fields and slot[1] == "forward":
            del fields["forward"]


def can_install(module: Module) -> bool:
    wrapped = vars(module).get("_original_forward")  # by `Accelerator.prepare`
    return _slot(module) is not None or _is_ours(wrapped)


def _slot(module: Module) -> tuple[Any, str] | None:
    """Where the `forward` is kept that is the class's, ours or a hub kernel."""
    fields = vars(module)
    for holder, name in places(module):
        function = function_of(holder.get(name))
        if function is type(module).forward or _is_ours(holder.get(name)):
            return holder, name
        if function is not None and "_kernel_repo" in fields:
            return holder, name
    return None if "forward" in fields else (fields, "forward")


def _is_ours(method: object) -> bool:
    return getattr(function_of(method), "__globals__", None) is globals()


def is_stock(module: Any) -> bool:
    """Whether a child without parameters runs its class's code, or what is meant to equal it."""
    fields = module.__dict__
    if "forward" not in fields or "_kernel_repo" in fields:
        return True
    moves = type(fields.get("_hf_hook")).__name__ == "AlignDevicesHook"
    inner = fields.get("_old_forward" if moves else "forward")
    return function_of(inner) is type(module).forward


def bypassable(module: Any) -> Any:
    """The module's patch, if nothing else runs when the module is called."""
    fields = {} if module is None else module.__dict__
    patch, method = fields.get(_MARK), fields.get("forward")
    if patch is None or not isinstance(method, MethodType) or method.__func__ is not patch.forward:
        return None
    return None if has_hooks(module) else patch


CHANGED = "its code or settings changed after fusenorm.patch. Call fusenorm.patch again"


@internals.fixed_when_traced
def warn_of_fallback(kind: str, cause: str) -> None:
    """For what the report calls fused. Python shows each text once."""
    warnings.warn(f"Part of a {kind} runs unfused: {cause}.", RuntimeWarning, stacklevel=1)


def parameters(kind: type[Module]) -> list[inspect.Parameter]:
    """Those of `forward` that have a place and a name, without `self`."""
    try:
        found = list(inspect.signature(kind.forward).parameters.values())
    except (AttributeError, TypeError, ValueError):  # TorchScript's have no signature
        return []
    return [p for p in found[1:] if p.kind == p.POSITIONAL_OR_KEYWORD]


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


# A copy must not get methods that are bound to the original. `copy`, `pickle` and DataParallel all
# look their hooks up on the instance.


def _replicate(module: Module) -> Module:
    replica: Module = type(module)._replicate_for_data_parallel(module)
    install(replica, installed(module))
    return replica


def _reduce(module: Module, protocol: int) -> tuple[Any, ...]:
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    make, arguments, state, *rest = reduced
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if name not in (_MARK, *_COPYING)}
        if _is_ours(state.get("forward")):
            del state["forward"]
    return patched_when_restored, (installed(module), make, arguments), state, *rest


def patched_when_restored(patch: Patch | None, make: Any, arguments: tuple[Any, ...]) -> Module:
    """Pickles name this function."""
    module: Module = make(*arguments)
    patch_when_restored(module, patch)
    return module


def patch_when_restored(module: Module, patch: Patch | None) -> None:
    """For a module that is yet to get its state."""

    def restore(state: Any) -> None:
        from fusenorm._patch.examine import examine

        del vars(module)["__setstate__"]
        type(module).__setstate__(module, state)
        if patch is None:
            examine(module)
        else:
            install(module, patch)

    vars(module)["__setstate__"] = restore
