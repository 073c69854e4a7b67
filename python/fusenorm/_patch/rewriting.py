"""Gives a module its own `forward` again, with the expressions that a fusion knows replaced.

The new function is never run here. It is right by construction: a site checks on each call what its
fusion needs, and otherwise does what the expression did.
"""

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType

from torch.nn import Module, ModuleList

from fusenorm._patch import verdicts
from fusenorm._patch.analysis import source
from fusenorm._patch.analysis.draft import Draft, Rules, outcomes
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.analysis.modules import output_width
from fusenorm._patch.fusions import Fusion, rope
from fusenorm._patch.fusions.padding import masks
from fusenorm._patch.runtime.rewritten import Rewritten, call_children_directly
from fusenorm._patch.runtime.state import Finding, Settings, patch_of

_Function = Callable[..., object]


def examine(
    module: Module,
    fusions: Sequence[Fusion],
    settings: Settings,
    outer: _Function,
    callers: tuple[_Function, ...] = (),
) -> Finding:
    """`outer` is the module's `forward`, or a method that those callers lead to.

    Raises Mismatch if its source cannot be followed.
    """
    function = inspect.unwrap(outer)
    if type(function) is not FunctionType:
        raise Mismatch("its forward is no Python function")
    text = source.read(function)
    text.require_plain()
    rules = Rules(frozenset(fusion.name for fusion in fusions), settings.skipped_children)

    def find() -> Finding:
        draft = Draft(module, text, rules, outer if not callers else None)
        kept = _rewrite_methods(draft, fusions, settings, (*callers, outer))
        for fusion in fusions:
            fusion.rewrite(draft)
        call_children_directly(draft)
        left = "; ".join(dict.fromkeys(draft.left))
        if not (draft.fused or draft.minor or draft.needed):
            return Finding(left=left, facts=tuple(draft.facts))
        patch = Rewritten(outer, draft)
        patch.source = "\n\n".join([patch.source, *draft.other_sources, *kept])
        told = draft.fused or ([] if left else draft.minor)
        return Finding(patch, "; ".join(dict.fromkeys(told)), left, facts=tuple(draft.facts))

    children = tuple((name, _kind(child)) for name, child in module._modules.items())
    tests = tuple(outcomes(module, text).items())
    return verdicts.shared((type(module), outer, callers, rules, children, tests), module, find)


def _kind(child: Module | None) -> object:
    """All that a fusion asks about a child, unless it notes a fact."""
    parts = tuple(map(_kind, child)) if isinstance(child, ModuleList) else ()
    return type(child), patch_of(child), output_width(child), parts


def _rewrite_methods(
    draft: Draft, fusions: Sequence[Fusion], settings: Settings, callers: tuple[_Function, ...]
) -> list[str]:
    """Rewrite `super().forward(...)` and `self.method(...)` too, and return their text."""
    sources: dict[str, None] = {}
    for call in draft.calls:
        outer = _method(draft, call.func)
        if type(outer) is not FunctionType or outer in callers:
            continue
        names = getattr(getattr(inspect.unwrap(outer), "__code__", None), "co_names", ())
        nominated = rope.is_named_for_it, masks.is_named_for_it, draft.module._modules.__contains__
        if not any(test(name) for test in nominated for name in names):
            continue
        again = functools.partial(
            examine, fusions=fusions, settings=settings, outer=outer, callers=callers
        )
        with contextlib.suppress(Mismatch):
            finding = again(draft.module)
            draft.facts.append(functools.partial(_is_still, finding, again))
            draft.fused += filter(None, [finding.fused])
            draft.left += filter(None, [finding.left])
            if isinstance(finding.patch, Rewritten):
                draft.wrap(call.func, functools.partial(draft.call, finding.patch.instead_of))
                draft.offers_of_methods.append(finding.patch.offers)
                draft.needed, sources[finding.patch.source] = True, None
    return list(sources)


def _is_still(finding: Finding, again: Callable[[Module], Finding], module: Module) -> bool:
    return again(module) is finding


def _method(draft: Draft, node: ast.expr) -> object:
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
