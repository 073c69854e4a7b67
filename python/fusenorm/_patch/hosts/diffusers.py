"""diffusers: its hooks, and the processors to which its attention modules leave their work."""

import ast
import contextlib
from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from fusenorm._patch.analysis import source
from fusenorm._patch.analysis.draft import Draft, Rules
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions import Fusion, linear, rope
from fusenorm._patch.hosts.places import Place
from fusenorm._patch.probing.twins import isolated
from fusenorm._torch.internals import is_dynamo_compiling, is_plain

_ATTENTIONS = ("dispatch_attention_fn", "scaled_dot_product_attention")


def places(module: Module) -> Iterator[Place]:
    registry: Any = vars(module).get("_diffusers_hook")
    if getattr(registry, "_module_ref", None) is module:
        for reference in registry._fn_refs[:1]:
            yield from (Place(reference, name) for name in ("original_forward", "forward"))


class _Found(NamedTuple):
    original: Any
    rewritten: Any = None
    fused: tuple[str, ...] = ()
    left: tuple[str, ...] = ()
    source: str = ""


class Site:
    def __init__(self, module: Module, rules: Rules) -> None:
        self._first, self._rules = type(module.processor), rules
        self.found = {self._first: _examine(module, self._first, rules)}

    def hold(self, module: Module) -> bool:
        """For the report, which tells of the first processor."""
        kind = type(module.processor)
        return kind is self._first and kind.__call__ is self.found[kind].original

    def instead_of(self, module: Module, processor: Any) -> Any:
        """One that is set after `patch` is examined when it is first called."""
        kind = type(processor)
        found = self.found.get(kind)
        if found is None or found.original is not kind.__call__:
            if is_dynamo_compiling():
                return processor
            found = self.found[kind] = isolated(lambda: _examine(module, kind, self._rules))
        return processor if found.rewritten is None else partial(found.rewritten, processor)


def _examine(module: Module, kind: type, rules: Rules) -> _Found:
    function = kind.__call__
    if type(function) is FunctionType and function is not Module.__call__:
        with contextlib.suppress(Mismatch):
            return _rewritten(module, function, rules)
    return _Found(function, left=(f"the code of its processor, {kind.__name__}, cannot be read",))


def _rewritten(module: Module, function: FunctionType, rules: Rules) -> _Found:
    if hasattr(function, "__wrapped__"):
        raise Mismatch
    text = source.read(function)
    text.require_plain(1)
    draft = Draft(module, text, rules, holder=1)
    for fusion in (rope.FUSION, linear.FUSION):
        if fusion.name in rules.fusions:
            fusion.rewrite(draft)
    attentions = [call for call in draft.calls if ast.unparse(call.func).endswith(_ATTENTIONS)]
    for call in attentions:
        draft.wrap(call, lambda node: draft.call(_with_one_layout, node))
    new, shown = draft.compiled()
    rewritten = source.dressed(new, function) if draft.replaced or attentions else None
    return _Found(function, rewritten, tuple(draft.fused or draft.minor), tuple(draft.left), shown)


def _with_one_layout(y: Any) -> Any:
    """Attention's result, whose gradient is to have its strides.

    PyTorch 2.11 reuses cuDNN's backward plan for a gradient of other strides, and then gives wrong
    results. FLUX's two kinds of block have such gradients.
    """
    if not is_dynamo_compiling() and type(y) is Tensor and y.requires_grad and is_plain(y):
        y.register_hook(partial(_restrided, y.stride()))
    return y


def _restrided(strides: tuple[int, ...], dy: Tensor | None) -> Tensor | None:
    if dy is None or dy.stride() == strides or not is_plain(dy):
        return None
    return dy.new_empty_strided(dy.shape, strides).copy_(dy)


def _rewrite(draft: Draft) -> None:
    me = draft.me.id
    calls = [call for call in draft.calls if ast.unparse(call.func) == f"{me}.processor"]
    calls = [call for call in calls if [*map(ast.unparse, call.args[:1])] == [me]]
    if not (calls and callable(getattr(draft.module, "processor", None))):
        return
    site = Site(draft.module, draft.rules)
    draft.facts.append(site.hold)
    (found,) = site.found.values()
    draft.fused += found.fused
    draft.left += found.left
    draft.other_sources.append(found.source)
    draft.needed = True
    for call in calls:
        draft.wrap(call.func, lambda node: draft.call(site.instead_of, draft.me, node))


PROCESSORS = Fusion("", rewrite=_rewrite)  # `skip` names the fusions inside
