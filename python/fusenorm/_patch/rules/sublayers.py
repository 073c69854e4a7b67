"""Calls of a rewritten child. With one token, `Module.__call__` takes as long as a kernel."""

import ast
from types import MethodType
from typing import Any

from torch.nn import Module

from fusenorm._patch import forward
from fusenorm._patch.draft import Draft


def callee(module: Any, name: str, inference: bool) -> Any:
    """The child's rewritten `forward`, if calling the child would run nothing else."""
    child = module._modules.get(name)
    patch: Any = forward.bypassable(child) if inference else None
    kind = type(child)
    if not hasattr(patch, "function") or kind.forward is not patch.original:
        return getattr(module, name)
    direct = kind.__call__ is Module.__call__ and child._compiled_call_impl is None
    return MethodType(patch.function, child) if direct else child


def rewrite(draft: Draft) -> None:
    for call in draft.calls:
        if (name := draft.child(call)) and hasattr(draft.patch_of(name), "function"):
            draft.replace(
                call.func, draft.call(callee, draft.me, ast.Constant(name), draft.inference(call))
            )
