"""The residual add joins a norm: the one that reads the sum next, or else the one just before it.

The sum is computed where the model computes it, and is an ordinary tensor. The norm's result waits
in the `Carry` until the model asks for it, and is dropped if the model asks for something else.
"""

import ast
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._patch.analysis.draft import Draft, is_plain_test, load
from fusenorm._patch.analysis.flow import in_order, is_stored
from fusenorm._patch.fusions.norm.calls import Carry, Norms, Reader, Site
from fusenorm._patch.fusions.norm.exposure import is_exposed

_Reader = Reader | None
_RETURNED, _ESCAPES = "returned", "escapes"


class Ends(NamedTuple):
    """What a layer offers to the loop that calls it.

    Attributes:
        entry: The site of the norm that reads the first parameter, if there is one.
        is_exposed: Whether the layer's code could ask for that parameter's gradient.
        returns_a_sum: Whether the result is a residual add, which the next norm may take on.
    """

    entry: Site | None
    is_exposed: bool
    returns_a_sum: bool


def without_gradients(reader: _Reader) -> _Reader:
    """For a sum whose gradient somebody could ask for."""
    return None if torch.is_grad_enabled() else reader


def add(reader: _Reader, carry: Carry, left: Any, right: Any) -> Any:
    total = None if reader is None else reader[0].add_ahead(reader[1], carry, right, left)
    return left + right if total is None else total


def add_scaled(reader: _Reader, carry: Carry, other: Any, x: Any, scale: Any) -> Any:
    """`other + x * scale`."""
    if reader is None or type(scale) not in (int, float):
        return add(reader, carry, other, x * scale)
    total = reader[0].add_ahead(reader[1], carry, x, other, None if scale == 1 else scale)
    return other + x * scale if total is None else total


def add_three(reader: _Reader, carry: Carry, x: Any, x2: Any, residual: Any) -> Any:
    """`x + x2 + residual`, of layers whose attention and MLP lie side by side."""
    tensors = isinstance(x, Tensor) and isinstance(x2, Tensor) and isinstance(residual, Tensor)
    total = None
    if reader is not None and tensors and (x.dtype, x.shape) == (x2.dtype, x2.shape):
        total = reader[0].add_ahead(reader[1], carry, x, residual, x2=x2)
    return add(reader, carry, x + x2, residual) if total is None else total


def add_normalised(
    site: Site, module: Module, reader: _Reader, carry: Carry, other: Any, x: Any
) -> Any:
    """`other + norm(x)`. A norm that reads the sum saves more, since it also adds the gradients."""
    affine = site.affine(module, x) if reader is None else None
    alike = affine is not None and isinstance(other, Tensor) and other.dtype in FLOAT_DTYPES
    if affine is not None and alike and other.shape == x.shape and affine.can_add(x, other):
        return affine.normalise_then_add(x, other)
    return add(reader, carry, other, site.normalise(module, carry, x))


def rewrite(draft: Draft, norms: Norms) -> None:
    search, returns = _Search(draft, norms), False
    first = {parameter.arg for parameter in draft.parameters[1:2]}
    entry = norms.sites.get(search.reader(draft.source.tree.body, first))
    inner = set()
    for node in draft.live if norms.sites else ():
        if not _is_add(node) or node in inner or node in draft.replaced:
            continue
        if isinstance(node, ast.AugAssign):
            if _skips(draft, node.target) or _skips(draft, node.value):
                draft.leave(node, "a residual add in place is not fused: write `a = a + b`")
        elif not any(
            isinstance(side, (ast.Tuple, ast.Constant)) for side in (node.left, node.right)
        ):
            returns |= _rewrite_add(draft, norms, node, search.reader_of(node))
            inner.add(node.left)
    if entry is not None and not (draft.needed or draft.left):
        _note_other_code(draft)
    entry = entry if entry and not entry.overwritten else None
    exposed = entry is not None and is_exposed(draft, draft.parameters[1])
    draft.offers[Ends] = Ends(entry, exposed, returns)


def _note_other_code(draft: Draft) -> None:
    """The layer's input goes past its first norm, into a helper or a child."""
    for use in draft.flow.consumers(draft.parameters[1]):
        call = draft.receiver(use)
        if call in draft.calls and len(call.args) + len(call.keywords) > 1:
            draft.leave(call, "a residual add in another function is not fused: write it inline")


def _rewrite_add(draft: Draft, norms: Norms, node: ast.BinOp, reader: Any) -> bool:
    overwritten = draft.flow.is_overwritten(node)
    leaves = [] if overwritten else _leaves(reader)
    names = [norms.sites[leaf].name for leaf in leaves if leaf in norms.sites]
    before = None if names else _norm_before(draft, norms, node)
    if not (names or _RETURNED in leaves or before):
        if _skips(draft, node.left) or _skips(draft, node.right):
            cause = "the sum is changed in place" if overwritten else "no norm here reads the sum"
            draft.leave(node, f"a residual add is not fused, since {cause}")
        return False

    target = _expression(draft, norms, None if overwritten else reader)
    exposed = is_exposed(draft, node, may_return=not names)
    target = draft.call(without_gradients, target) if exposed else target
    scaled: list[Any] = [side for side in (node.right, node.left) if _is_scaled(draft, side)]
    if before is not None:
        call, side = before
        site, other = norms.sites.pop(call), node.left if side is node.right else node.right
        draft.replace(call, call.args[0])
        arguments = draft.bind(site), draft.me, target, norms.carry(), other, side
        draft.replace(node, draft.call(add_normalised, *arguments))
        draft.fused.append(f"residual add after {site.name}")
    elif (
        scaled
        and scaled[0] not in draft.replaced
        and (scaled[0] is node.right or isinstance(node.right, ast.Name))
    ):
        other = node.left if scaled[0] is node.right else node.right
        factors = scaled[0].left, scaled[0].right
        draft.replace(node, draft.call(add_scaled, target, norms.carry(), other, *factors))
    elif (
        _is_add(node.left) and node.left not in draft.replaced and isinstance(node.right, ast.Name)
    ):
        terms = node.left.left, node.left.right, node.right  # type: ignore[attr-defined]
        draft.replace(node, draft.call(add_three, target, norms.carry(), *terms))
    else:
        draft.replace(node, draft.call(add, target, norms.carry(), node.left, node.right))
    draft.fused += [f"residual add in {name}{', without gradients' * exposed}" for name in names]
    draft.needed = True
    return _RETURNED in leaves


class _Search:
    """Finds what reads a tensor next: a norm's call, `_RETURNED`, `_ESCAPES` to code that might
    change it, None, or a triple of a test and the answer for each of its outcomes."""

    def __init__(self, draft: Draft, norms: Norms) -> None:
        self._draft, self._flow, self._sites = draft, draft.flow, norms.sites

    def reader_of(self, node: ast.BinOp) -> Any:
        target = self._flow.target(node)
        if isinstance(target, ast.Name):
            return self.reader(self._flow.following(self._flow.statement(node)), {target.id})
        return self._use(node)

    def reader(
        self, statements: list[Any], names: set[str], stored: frozenset[str] = frozenset()
    ) -> Any:
        for index, statement in enumerate(statements):
            rest = statements[index + 1 :]
            found = in_order(n for n in ast.walk(statement) if isinstance(n, ast.Name))
            touches = any(name.id in names for name in found)
            if isinstance(statement, ast.With) and touches:
                return self.reader(statement.body + rest, names, stored)
            if isinstance(statement, ast.If) and touches:
                return self._branch(statement, rest, names, stored)
            if not touches and writes_state(self._draft, statement, {self._draft.me.id}):
                return _ESCAPES
            aliases = set()
            for name in found:
                if name.id in names and not is_stored(name, self._flow):
                    if isinstance(target := self._flow.target(name), ast.Name):
                        aliases.add(target.id)
                    elif use := self._use(name):
                        return _ESCAPES if isinstance(statement, (ast.For, ast.While)) else use
            assigned = {name.id for name in found if isinstance(name.ctx, ast.Store)}
            names, stored = names - assigned | aliases, stored | assigned | aliases
            if isinstance(statement, (ast.Return, ast.Raise)):
                break
        return None

    def _branch(
        self, node: ast.If, rest: list[Any], names: set[str], stored: frozenset[str]
    ) -> Any:
        if self.reader([ast.Expr(node.test)], names) is _ESCAPES:
            return _ESCAPES
        taken, other = (
            self.reader(part + rest, names, stored) for part in (node.body, node.orelse)
        )
        read = {name.id for name in ast.walk(node.test) if isinstance(name, ast.Name)}
        # The test is evaluated a second time, at the add. Nothing but parameters is sure to be set.
        given = {parameter.arg for parameter in self._draft.parameters} - names - stored
        truth = self._draft.truth(node.test)
        if truth is not None and _ESCAPES not in (*_leaves(taken), *_leaves(other)):
            return taken if truth else other
        if taken is not other and is_plain_test(node.test) and read <= given:
            return node.test, taken, other
        return _ESCAPES if _ESCAPES in (*_leaves(taken), *_leaves(other)) else other or taken

    def _use(self, node: ast.expr) -> Any:
        """None for a use that only reads."""
        parent, receiver = self._flow.parents[node], self._draft.receiver(node)
        if receiver in self._sites:
            return receiver
        method, call = self._flow.method(node)
        if call is not None and method in ("to", "contiguous"):  # which mostly return the tensor
            return self._use(call)
        if isinstance(parent, ast.Return) or getattr(parent, "elts", [])[:1] == [node]:
            return _RETURNED if self._draft.is_forward else _ESCAPES
        if receiver is not None:
            return None if ast.unparse(receiver.func).startswith(("torch.", "len")) else _ESCAPES
        reads = self._flow.reads_metadata(node) or isinstance(parent, (ast.BinOp, ast.Compare))
        return None if reads else _ESCAPES


def writes_state(draft: Draft, statement: ast.stmt, holders: set[str]) -> bool:
    """Whether it may change a norm through one of these variables, after its result is computed."""
    for node in filter(draft.flow.may_write_state, ast.walk(statement)):
        changed = getattr(node, "func", node)
        while isinstance(changed, (ast.Attribute, ast.Subscript)):
            changed = changed.value
        if getattr(changed, "id", None) in holders:
            return True
    return False


def _leaves(reader: Any) -> list[Any]:
    return [*_leaves(reader[1]), *_leaves(reader[2])] if isinstance(reader, tuple) else [reader]


def _expression(draft: Draft, norms: Norms, reader: Any) -> ast.expr:
    if isinstance(reader, tuple):
        return ast.IfExp(reader[0], *(_expression(draft, norms, part) for part in reader[1:]))
    if reader is _RETURNED:
        return ast.Attribute(norms.carry(), "next", ast.Load())
    if reader in norms.sites:
        return ast.Tuple([draft.bind(norms.sites[reader]), load(draft.me.id)], ast.Load())
    return ast.Constant(None)


def _norm_before(draft: Draft, norms: Norms, node: ast.BinOp) -> tuple[Any, ast.expr] | None:
    """A norm's call whose result is one side of this add and nothing else, and that side."""
    flow, statement = draft.flow, draft.flow.statement(node)
    for side, other in ((node.right, node.left), (node.left, node.right)):
        call, *more = flow.sources(side)
        site = norms.sites.get(call)
        if more or site is None or site.overwritten or not isinstance(other, ast.Name):
            continue
        near = [flow.statement(call), *flow.following(flow.statement(call))[:1]]
        takes_a_sum = any(source in draft.replaced for source in flow.sources(call.args[0]))
        adjacent = statement in near and flow.context(call) is flow.context(node)
        if list(flow.consumers(call)) == [side] and adjacent and not takes_a_sum:
            return None if site.given or flow.is_conditional(call) else (call, side)
    return None


def _is_add(node: ast.AST) -> bool:
    return isinstance(getattr(node, "op", None), ast.Add)


def _is_scaled(draft: Draft, node: Any) -> bool:
    """`x * self.setting`, or times a number."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    names = {name.id for name in ast.walk(node.right) if isinstance(name, ast.Name)}
    return is_plain_test(node.right) and names <= {draft.me.id}


def _skips(draft: Draft, node: ast.expr) -> bool:
    """Whether this side of an add is also what a sublayer has read."""
    if not isinstance(node, ast.Name):
        return _is_add(node) and (_skips(draft, node.left) or _skips(draft, node.right))  # type: ignore[attr-defined]
    flow = draft.flow
    sources = flow.definitions(node) if isinstance(node.ctx, ast.Store) else flow.sources(node)
    uses = [use for source in sources for use in flow.consumers(source)]
    return any(draft.child(draft.receiver(use)) and use.lineno <= node.lineno for use in uses)
