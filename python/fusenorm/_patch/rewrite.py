"""Gives a module its own `forward` again, with the statements that a rule recognises replaced."""

import ast
import contextlib
import functools
import inspect
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch.nn import Module, ModuleList

from fusenorm._patch import forward, probe, rehearsal, source, wrappers
from fusenorm._patch.draft import Draft, settings
from fusenorm._patch.report import Finding, Mismatch
from fusenorm._patch.rules import (
    activation,
    embedding,
    loss,
    masks,
    modulation,
    norm_calls,
    processors,
    projections,
    residual,
    rope,
    stack,
    sublayers,
)
from fusenorm._torch import internals

# For each function and kind of module: what was found, and what else that depended on.
_findings: dict[object, list[tuple[list[Any], Finding]]] = {}


class Rewritten(forward.Patch):
    """A `forward`, or a method that it calls. The attributes are for the parent's rules.

    Attributes:
        readers: For each parameter, by place and by name, that only projections read: those.
        entry: The site of the norm that reads the first parameter, if there is one.
        ends_in_a_sum: Whether the result is a residual add, which the next norm may take on.
        modulates: Whether it scales a norm's result, as the layers with gated adds do.
    """

    def __init__(self, outer: Any, old: FunctionType, new: FunctionType) -> None:
        super().__init__(outer)
        self.readers: dict[int | str, tuple[str, ...]] = {}
        self.entry: Any = None
        self.ends_in_a_sum = self.modulates = False
        self._old, self._new = old, new
        self._by_class: dict[type, Any] = {}
        self.function: Any = source.rewrapped(outer, old, new)
        if self.function is None:
            raise Mismatch("a decorator of its forward is no plain function with `functools.wraps`")

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = type(module)
        if kind.forward is self.original:
            return self.function(module, *args, **kwargs)
        if self.is_current(module):
            return self._by_class[kind][1](module, *args, **kwargs)
        forward.warn_of_fallback(kind.__name__, forward.CHANGED)
        return kind.forward(module, *args, **kwargs)

    def is_current(self, module: Module) -> bool:
        return type(module).forward is self.original or _is_only_decorated(self, type(module))

    def instead_of(self, method: Any) -> Any:
        if wrappers.function_of(method) is not self.original:
            return method
        return MethodType(self.function, method.__self__)


@internals.fixed_when_traced
def _is_only_decorated(patch: Rewritten, kind: type[Module]) -> bool:
    """FSDP2 gives a module a subclass, whose `forward` transformers then decorates once more."""
    if patch._by_class.get(kind, [None])[0] is not kind.forward:
        patch._by_class[kind] = kind.forward, source.rewrapped(kind.forward, patch._old, patch._new)
    return patch._by_class[kind][1] is not None


class _Method(NamedTuple):
    """What was found in a method, on which its caller's finding depends."""

    callers: tuple[Any, ...]
    outer: Any
    finding: Finding

    def hold(self, module: Module) -> bool:
        return examine(module, self.outer, self.callers) is self.finding


def examine(module: Module, outer: Any, callers: tuple[Any, ...] = ()) -> Finding:
    """`outer` is the module's `forward`, or a method that those callers lead to."""
    function = inspect.unwrap(outer)
    if type(function) is not FunctionType:
        raise Mismatch("its forward is no Python function")
    text = source.read(function)
    children = tuple((name, _kind(child)) for name, child in module._modules.items())
    key = type(module), outer, callers, children, tuple(settings(module, text).items())
    known = _findings.setdefault(key, [])
    for facts, finding in known:
        if all(part.hold(module) for part in facts):
            return finding
    draft = Draft(module, text, is_forward=not callers)
    known.append((draft.facts, _rewritten(draft, outer, callers)))
    return known[-1][1]


def _kind(child: Any) -> object:
    """All that a rule asks about a child, unless it probes it."""
    parts = tuple(map(_kind, child)) if isinstance(child, ModuleList) else ()
    return type(child), forward.installed(child), probe.output_width(child), parts


def _rewritten(draft: Draft, outer: Any, callers: tuple[Any, ...]) -> Finding:
    _rewrite_methods(draft, (*callers, outer))
    norms = norm_calls.Norms(draft)
    rope.rewrite(draft, norms)
    processors.rewrite(draft)
    modulation.rewrite(draft, norms)
    stack.rewrite(draft, norms)
    entry, ends_in_a_sum = residual.rewrite(draft, norms)
    norms.rewrite()
    activation.rewrite(draft)
    loss.rewrite(draft)
    embedding.rewrite(draft)
    masks.rewrite(draft)
    projections.rewrite(draft)
    sublayers.rewrite(draft)

    left = "; ".join(dict.fromkeys(draft.left))
    if not (draft.fused or draft.minor or draft.needed):
        return Finding(left=left)
    patch = Rewritten(outer, draft.source.function, new := draft.compiled())
    patch.readers = projections.readers(draft)
    patch.entry, patch.ends_in_a_sum, patch.modulates = entry, ends_in_a_sum, draft.modulates
    if where := rehearsal.difference(draft, source.dressed(new, draft.source.function)):
        return Finding(left=f"rewritten, its forward differs from the original in {where}")
    told = draft.fused or ([] if left else draft.minor)
    fused = "; ".join(dict.fromkeys(told))
    return Finding(patch, fused, left, tuple(draft.heads), tuple(draft.keeps_logits))


def _rewrite_methods(draft: Draft, callers: tuple[Any, ...]) -> None:
    """`super().forward(...)` and `self.method(...)` are rewritten in their turn."""
    for call in draft.calls:
        outer = _method(draft, call.func)
        if type(outer) is not FunctionType or outer in callers:
            continue
        names = getattr(getattr(inspect.unwrap(outer), "__code__", None), "co_names", ())
        if not any(name in draft.module._modules or rope.is_named_for_it(name) for name in names):
            continue
        with contextlib.suppress(Mismatch):
            finding = examine(draft.module, outer, callers)
            draft.facts.append(_Method(callers, outer, finding))
            draft.fused += filter(None, [finding.fused])
            draft.left += filter(None, [finding.left])
            draft.heads += finding.heads
            draft.keeps_logits += finding.keeps_logits
            if finding.patch is not None:
                draft.wrap(call.func, functools.partial(draft.call, finding.patch.instead_of))
                draft.needed = True


def _method(draft: Draft, node: ast.expr) -> Any:
    if not isinstance(node, ast.Attribute):
        return None
    classes, receiver = type(draft.module).__mro__, ast.unparse(node.value)
    if receiver.startswith("super("):
        owners = [kind.__name__ for kind in classes]
        classes = (
            classes[owners.index(draft.source.owner) + 1 :] if draft.source.owner in owners else ()
        )
    elif receiver != draft.me.id:
        return None
    return next((vars(kind)[node.attr] for kind in classes if node.attr in vars(kind)), None)
