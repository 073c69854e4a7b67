"""Loads the patched modules in pickles of version 1, which hold what their probes had found."""

import sys
from types import MethodType, ModuleType
from typing import Any

from fusenorm._patch import forward

_KINDS = {
    "attention": "Attention",
    "gated_norm": "GatedNorm",
    "layer": "Layer",
    "mlp": "Mlp",
    "norm": "Norm",
}


class _Match:
    pass


class _Patch:
    """Its module is restored after it, and is then examined anew."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = state["module"]
        self.forward = MethodType(type(module).forward, module)
        forward.patch_when_restored(module, None)


def register() -> None:
    for file, kind in _KINDS.items():
        home = sys.modules[f"{__package__}.{file}"] = ModuleType(f"{__package__}.{file}")
        vars(home).update({f"{kind}Patch": _Patch, f"{kind}Match": _Match})
