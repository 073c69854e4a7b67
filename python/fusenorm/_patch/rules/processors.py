"""diffusers' attention modules leave their work to a processor, which gets the module."""

import ast
import contextlib
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from torch.nn import Module

from fusenorm._patch import probe, source
from fusenorm._patch.draft import Draft
from fusenorm._patch.report import Mismatch
from fusenorm._patch.rules import projections, rope
from fusenorm._patch.rules.norm_calls import Norms
from fusenorm._torch.internals import is_dynamo_compiling


class _Found(NamedTuple):
    original: Any
    rewritten: Any = None
    fused: tuple[str, ...] = ()
    left: tuple[str, ...] = ()


class Site:
    def __init__(self, module: Any) -> None:
        self._first = type(module.processor)
        self.found = {self._first: _examine(module, self._first)}

    def hold(self, module: Any) -> bool:
        """For the report, which tells of the first processor."""
        kind = type(module.processor)
        return kind is self._first and kind.__call__ is self.found[kind].original

    def instead_of(self, module: Any, processor: Any) -> Any:
        """One that is set after `patch` is examined when it is first called."""
        kind = type(processor)
        found = self.found.get(kind)
        if found is None or found.original is not kind.__call__:
            if is_dynamo_compiling():
                return processor
            with probe.isolated():
                found = self.found[kind] = _examine(module, kind)
        return processor if found.rewritten is None else partial(found.rewritten, processor)


def _examine(module: Any, kind: Any) -> _Found:
    function = kind.__call__
    if type(function) is FunctionType and function is not Module.__call__:
        with contextlib.suppress(Mismatch):
            return _rewritten(module, function)
    return _Found(function, left=(f"the code of its processor, {kind.__name__}, cannot be read",))


def _rewritten(module: Any, function: Any) -> _Found:
    if hasattr(function, "__wrapped__"):
        raise Mismatch
    draft = Draft(module, source.read(function), is_forward=False, holder=1)
    rope.rewrite(draft, Norms(draft))
    projections.rewrite(draft)
    new = source.dressed(draft.compiled(), function) if draft.replaced else None
    return _Found(function, new, tuple(draft.fused or draft.minor), tuple(draft.left))


def rewrite(draft: Draft) -> None:
    me = draft.me.id
    calls = [call for call in draft.calls if ast.unparse(call.func) == f"{me}.processor"]
    calls = [call for call in calls if [*map(ast.unparse, call.args[:1])] == [me]]
    if not (calls and callable(getattr(draft.module, "processor", None))):
        return
    site = Site(draft.module)
    draft.facts.append(site)
    (found,) = site.found.values()
    draft.fused += found.fused
    draft.left += found.left
    draft.needed = True
    for call in calls:
        draft.wrap(call.func, lambda node: draft.call(site.instead_of, draft.me, node))
