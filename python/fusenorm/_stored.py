"""The names that stored pickles need, and nothing else. CONTRIBUTING.md lists the versions."""

import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from torch.nn import Module


def __getattr__(name: str) -> object:
    """Version 3 names `restored`. `patch` is imported only when a pickle asks for it."""
    if name != "restored":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fusenorm._patch import driver

    return driver.restored


def _patch_when_restored(module: Module) -> None:
    """Versions 1 and 2 kept their settings in attributes of the module."""
    from fusenorm._patch import driver
    from fusenorm._patch.runtime.state import Settings

    def settings() -> Settings:
        old = {n: vars(module).pop(n) for n in list(vars(module)) if n.startswith("_fusenorm")}
        return Settings(keep_logits="_fusenorm_drops_logits" not in old)

    driver.patch_when_restored(module, None, settings)


def _version_2(_: None, make: Callable[..., Module], arguments: tuple[object, ...]) -> Module:
    _patch_when_restored(module := make(*arguments))
    return module


class _Version1:
    """A module's patch. The module is restored after it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.forward = MethodType(type(state["module"]).forward, state["module"])
        _patch_when_restored(state["module"])


class _Unused:
    """What a probe of version 1 had found."""

    def __new__(cls, *_: object) -> "_Unused":
        return super().__new__(cls)


def register(package: ModuleType) -> None:
    homes: dict[str, dict[str, object]] = {
        "forward": {"patched_when_restored": _version_2},
        "formulas": {"Formula": _Unused},
    }
    for file in ("attention", "gated_norm", "layer", "mlp", "norm"):
        kind = file.title().replace("_", "")
        homes[file] = {f"{kind}Patch": _Version1, f"{kind}Match": _Unused}
    for file, names in homes.items():
        home = sys.modules[f"fusenorm._patch.{file}"] = ModuleType(f"fusenorm._patch.{file}")
        vars(home).update(names)
    # Pickles name a function by its module. Older ones name these, and new ones the public place.
    for file in ("_activations", "_casts", "_model_ops", "_norms", "_steering"):
        sys.modules[f"fusenorm.{file}"] = package
    for name in {*package.__all__} & {*package.ops.__all__}:
        getattr(package, name).__module__ = package.__name__
