"""Layers that are called in turn: each one's last add joins the norm that comes next.

The norm's gradient then bypasses the tensor between the layers. So this stops wherever a hook, a
checkpoint or the loop's own code could get hold of that tensor.
"""

import ast
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from fusenorm._patch.analysis import loops
from fusenorm._patch.analysis.draft import Draft, store
from fusenorm._patch.analysis.flow import position
from fusenorm._patch.fusions.norm.calls import Carry, Norms, Reader, Site, thread
from fusenorm._patch.fusions.residual.adds import Ends, writes_state
from fusenorm._patch.runtime.guards import bypassable
from fusenorm._patch.runtime.state import Patch, offer, patch_of, ran_unfused
from fusenorm._torch.internals import is_dynamo_compiling

_CLOSED = "the add between two layers cannot cross a checkpoint, a hook or a wrapper"


class Stack(Carry):
    def __init__(self, module: Module, path: str, last: Site | None) -> None:
        super().__init__()
        self._last = None if last is None else (last, module)
        self._open: Any = None  # a layer that was just found to be
        self._successors: dict[int, Any] = {}
        layers = None if is_dynamo_compiling() else loops.at(module, path)
        if isinstance(layers, ModuleList):
            listed = list(layers._modules.values())
            self._successors = dict(zip(map(id, listed), [*listed[1:], module], strict=True))
        self._module = module

    def call(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return layer(*args, **kwargs)
        self.layer, self.next = layer, self._reader_after(layer)
        outer, thread.carry = thread.carry, self
        try:
            return layer(*args, **kwargs)
        finally:
            thread.carry = outer

    def seen(self, value: Any) -> Any:
        """For any other use of a layer's result."""
        self.reader = self.ahead = None
        self._successors = {}
        return value

    def released(self, value: Any) -> Any:
        """The same for a variable. Its copy, which no norm keeps, may be changed in place."""
        pending = self.ahead is not None and self.ahead.x is value
        return self.seen(value.clone() if pending else value)

    def indexed(self, value: Any) -> Any:
        """The same for what the code takes apart, which is a tuple in most models."""
        return self.released(value) if isinstance(value, Tensor) else value

    def _reader_after(self, layer: Module) -> Reader | None:
        following = self._successors.get(id(layer))
        if following is None:
            return None
        if layer is not self._open and _open(layer) is None:
            ran_unfused(self._module, _CLOSED)
            return None
        if following is self._module:
            return self._last
        ends = offer(_open(following), Ends)
        self._open = None if ends is None else following
        if ends is None or ends.entry is None or (ends.is_exposed and torch.is_grad_enabled()):
            return None
        return ends.entry, following


def _open(layer: Module) -> Patch | None:
    """Its patch, if nothing comes between the loop and the layer's own code."""
    patch = bypassable(layer)
    if patch is None or layer._compiled_call_impl is not None:
        return None
    checkpoints = layer.training and getattr(layer, "gradient_checkpointing", False)
    return None if checkpoints and torch.is_grad_enabled() else patch


def rewrite(draft: Draft, norms: Norms) -> None:
    found = set()
    for loop in loops.loops(draft):
        layers = draft.part(loop.path)
        if "." in loop.path:  # a verdict's key has the children alone
            draft.facts.append(functools.partial(_ends_are, loop.path, _ends(layers)))
        if _ends_in_sums(layers):
            found.add(loop.path)
            _rewrite_loop(draft, norms, loop)
    for name, child in draft.module.named_children():
        if name not in found and _ends_in_sums(child):
            _rewrite_sequence(draft, name)


def _ends_are(path: str, ends: list[Ends], module: Module) -> bool:
    return _ends(loops.at(module, path)) == ends


def _ends(layers: Module | None) -> list[Ends]:
    found = (
        [offer(patch_of(layer), Ends) for layer in layers] if isinstance(layers, ModuleList) else []
    )
    return [ends or Ends(None, False, False) for ends in found]


def _ends_in_sums(layers: Module | None) -> bool:
    return any(ends.returns_a_sum for ends in _ends(layers))


def _rewrite_loop(draft: Draft, norms: Norms, found: loops.Loop) -> None:
    loop, name, layer, calls = found
    flow, unfused = draft.flow, f"the add between its {name} is not fused"
    others, indexed = _other_uses(draft, calls)
    # The final norm must be the first to read the last result, unless a condition says otherwise.
    after = [
        use for use in others if flow.block(use) is flow.block(loop) and use.lineno > loop.lineno
    ]
    last: Any = draft.receiver(after[0]) if after else None
    site = norms.sites.get(last)
    if site is not None and not site.overwritten and others[-1] is after[0]:
        others.remove(after[0])
    else:
        site = None
    for use in others:
        always = flow.block(use) is loop.body and not flow.is_conditional(use)
        if (
            always
            or isinstance(getattr(use, "ctx", None), (ast.Store, ast.Del))
            or use in flow.nested
            or _is_late(draft, loop, calls, use)
        ):
            draft.leave(flow.statement(use), f"{unfused}, since the loop uses their result")
            return
    ahead = [s for s in flow.following(loop) if site is not None and s.lineno < last.lineno]
    for statement in (*loop.body, *ahead):
        if writes_state(draft, statement, {draft.me.id, layer.id}):
            draft.leave(statement, f"{unfused}, since the loop may change the layers")
            return
    ends = _ends(draft.part(name))
    readers = [*(following.entry for following in ends[1:]), site]
    if not any(own.returns_a_sum and reader for own, reader in zip(ends, readers, strict=True)):
        draft.leave(loop, f"{unfused}, since no norm reads the sum")
        return

    stack = _call_through_stack(draft, name, calls, site, others, indexed)
    if site is not None:
        norms.carries[last] = stack


def _rewrite_sequence(draft: Draft, name: str) -> None:
    """`self.layer[0](x)`, then `self.layer[1](x)`, as in T5."""
    flow, unfused = draft.flow, f"the add between its {name} is not fused"
    items = [call for call in draft.calls if isinstance(call.func, ast.Subscript)]
    calls = [call for call in items if draft.attribute(call.func.value) == name]
    if len(calls) < 2 or any(isinstance(node, (ast.For, ast.While)) for node in draft.live):
        draft.left.append(f"{unfused}: no `for` loop or sequence of calls runs through them")
        return
    for index, call in enumerate(calls[:-1]):
        for use in set(_other_uses(draft, [call])[0]) - {c.args[0] for c in calls if c.args}:
            stored = isinstance(getattr(use, "ctx", None), (ast.Store, ast.Del))
            if stored or use in flow.nested or position(use) > position(calls[index + 1]):
                draft.leave(flow.statement(use), f"{unfused}, since the code uses their result")
                return
    for node in flow.between(calls[0], calls[-1]):
        if isinstance(node, ast.stmt) and writes_state(draft, node, {draft.me.id}):
            draft.leave(node, f"{unfused}, since the code may change the layers")
            return
    _call_through_stack(draft, name, calls, None, *_other_uses(draft, calls))


def _other_uses(draft: Draft, calls: list[ast.Call]) -> tuple[list[ast.expr], set[ast.expr]]:
    """Those that could get hold of a result, and where the results are unpacked."""
    others, indexed = loops.other_uses(draft, calls)
    lengths = [use for use in others if ast.unparse(draft.flow.parents[use]).startswith("len(")]
    return [u for u in others if not (draft.flow.reads_metadata(u) or u in lengths)], indexed


def _call_through_stack(
    draft: Draft,
    name: str,
    calls: list[ast.Call],
    last: Site | None,
    others: list[ast.expr],
    indexed: set[ast.expr],
) -> ast.Name:
    flow = draft.flow
    stack = draft.variable(draft.call(Stack, draft.me, ast.Constant(name), draft.bind(last)))
    for call in calls:
        draft.replace(
            call, ast.Call(_method(stack, "call"), [call.func, *call.args], call.keywords)
        )
    for use in others:
        draft.wrap(use, functools.partial(_seen, stack, "released", flow.can_assign_at(use)))
    for use in indexed - flow.nested:
        draft.wrap(use, functools.partial(_seen, stack, "indexed", flow.can_assign_at(use)))
    draft.fused.append(f"residual add across {name}")
    return stack


def _method(stack: ast.Name, name: str) -> ast.expr:
    return ast.Attribute(stack, name, ast.Load())


def _seen(stack: ast.Name, method: str, rebinds: bool, value: ast.expr) -> ast.expr:
    if rebinds and isinstance(value, ast.Name):
        return ast.NamedExpr(store(value.id), ast.Call(_method(stack, method), [value], []))
    return ast.Call(_method(stack, "seen" if method == "released" else method), [value], [])


def _is_late(draft: Draft, loop: ast.For, calls: list[ast.Call], use: ast.expr) -> bool:
    """Whether it may get a layer's result when the next layer has read that already."""
    step = [s for s in loop.body if not set(calls).isdisjoint(ast.walk(s))][-1]
    if not isinstance(use, ast.Name) or use.lineno <= (step.end_lineno or 0):
        return False
    inside = draft.flow.definitions(use) & set(ast.walk(loop))
    stale = any(not position(step) <= position(d) < position(use) for d in inside)
    return stale and not isinstance(draft.flow.parents[use], ast.BinOp)
