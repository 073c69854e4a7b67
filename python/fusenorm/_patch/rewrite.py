"""Gives a module its own `forward` again, with the statements that a rule recognises replaced."""

import inspect
from collections.abc import Hashable
from types import FunctionType
from typing import Any

from torch.nn import Module, ModuleList

from fusenorm._base import internals
from fusenorm._patch import forward, probe, rehearsal, source
from fusenorm._patch.draft import Draft, settings
from fusenorm._patch.facts import Facts
from fusenorm._patch.report import Finding, Mismatch
from fusenorm._patch.rules import activation, norm_calls, projections, residual, rope, stack

# For each function and kind of module: what was found, and what else that depended on.
_findings: dict[Hashable, list[tuple[list[Facts], Finding]]] = {}


class Rewritten(forward.Patch):
    """Attributes, for the rules of the module's parent:

    readers: For each parameter, by place and by name, that only projections read: those.
    entry: The site of the norm that reads the first parameter, if there is one.
    ends_in_a_sum: Whether the result is a residual add, which the next layer's norm may take on.
    """

    def __init__(self, kind: type[Module], old: FunctionType, new: FunctionType) -> None:
        super().__init__(kind)
        self._old, self._new = old, new
        self._decorated: dict[Any, Any] = {}
        self.readers: dict[int | str, tuple[str, ...]] = {}
        self.entry: Any = None
        self.ends_in_a_sum = False
        if not self._decorate(kind):
            raise Mismatch("a decorator of its forward is no plain function with `functools.wraps`")
        self.function = self._decorated[kind.forward]

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = type(module).forward
        if outer is self.original:
            return self.function(module, *args, **kwargs)
        # FSDP2 gives a module a subclass, whose `forward` transformers then decorates once more.
        if self.is_current(module):
            return self._decorated[outer](module, *args, **kwargs)
        forward.warn_of_change(type(module).__name__)
        return outer(module, *args, **kwargs)

    def is_current(self, module: Module) -> bool:
        return type(module).forward is self.original or self._decorate(type(module))

    @internals.fixed_when_traced
    def _decorate(self, kind: type[Module]) -> bool:
        if kind.forward not in self._decorated:
            self._decorated[kind.forward] = source.rewrapped(kind.forward, self._old, self._new)
        return self._decorated[kind.forward] is not None


def examine(module: Module) -> Finding:
    function = inspect.unwrap(type(module).forward)
    if type(function) is not FunctionType:
        raise Mismatch("its forward is no Python function")
    text = source.read(function)
    children = tuple((name, _kind(child)) for name, child in module._modules.items())
    key = type(module).forward, children, tuple(settings(module, text).items())
    known = _findings.setdefault(key, [])
    for facts, finding in known:
        if all(part.hold(module) for part in facts):
            return finding
    draft = Draft(module, text)
    known.append((draft.facts, _rewritten(draft)))
    return known[-1][1]


def _kind(child: Any) -> Hashable:
    """All that a rule asks about a child, unless it probes it."""
    parts = tuple(dict.fromkeys(map(_kind, child))) if isinstance(child, ModuleList) else ()
    size = child.out_features if probe.is_projection(child) else None
    return type(child), forward.installed(child), size, parts


def _rewritten(draft: Draft) -> Finding:
    norms = norm_calls.Norms(draft)
    rope.rewrite(draft, norms)
    stack.rewrite(draft, norms)
    entry, ends_in_a_sum = residual.rewrite(draft, norms)
    norms.rewrite()
    activation.rewrite(draft)
    projections.rewrite(draft)

    left = "; ".join(dict.fromkeys(draft.left))
    if not (draft.fused or draft.minor or draft.needed):
        return Finding(left=left)
    patch = Rewritten(type(draft.module), draft.source.function, new := draft.compiled())
    patch.readers = projections.readers(draft)
    patch.entry, patch.ends_in_a_sum = entry, ends_in_a_sum
    if where := rehearsal.difference(draft, new):
        return Finding(left=f"rewritten, its forward differs from the original in {where}")
    told = draft.fused or ([] if left else draft.minor)
    return Finding(patch, "; ".join(dict.fromkeys(told)), left)
