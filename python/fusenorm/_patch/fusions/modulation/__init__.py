"""A norm's result times `1 + scale`, plus a shift; and in such layers, gated residual adds.

Model code spreads these over statements, casts and helper functions. So each expression on the way
becomes a site of sites.py, and the last one that can take part runs the kernel.
"""

import ast
import contextlib
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from fusenorm._patch.analysis import source
from fusenorm._patch.analysis.draft import Draft, is_plain_test
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.activation.region import CASTS
from fusenorm._patch.fusions.modulation import sites as modulated
from fusenorm._patch.fusions.norm.calls import Norms
from fusenorm._patch.fusions.norm.exposure import is_exposed
from fusenorm._patch.runtime import deferred
from fusenorm._patch.runtime.state import offer, patch_of


class _Modulates:
    """Offered by a module that scales a norm's result, as the layers with gated adds do."""


def _rewrite(draft: Draft) -> None:
    sites, norms = _Sites(draft), draft.shared(Norms)
    scaled = [
        call for call, site in norms.sites.items() if not site.overwritten and sites.follow(call)
    ]
    draft.offers |= {_Modulates: _Modulates()} if scaled else {}
    if not (scaled or any(offer(patch_of(c), _Modulates) for c in draft.module.children())):
        _note_the_rest(draft, norms, sites)
        return
    gated = [node for node in draft.live if node not in sites.operands and sites.take_gated(node)]
    for call, site in list(norms.sites.items()):
        sums = [node for node in sites.origins(call.args[0]) if _is_sum(node)]
        if call in scaled or ({*sums} & {*gated} and not site.overwritten):
            del norms.sites[call]
            sites.exposed |= {node for node in sums if is_exposed(draft, node)}
            sums = [node for node in sums if node not in sites.exposed]
            sites.take_norm(call, site, sums)
            steps = ["modulation"] * (call in scaled)
            steps += ["gated residual add" if {*sums} & {*gated} else "residual add"] * bool(sums)
            draft.fused.append(f"{' and '.join(steps)} in {site.name}")
            gated = [node for node in gated if node not in sums]
    draft.fused += ["gated_add"] * bool(gated)
    _note_the_rest(draft, norms, sites)
    sites.finish()


def _note_the_rest(draft: Draft, norms: Norms, sites: "_Sites") -> None:
    for node in draft.live:
        if _is(node, ast.Mult) and node not in sites.operands:
            for x, factor in ((node.left, node.right), (node.right, node.left)):
                children = [draft.child(origin) or "" for origin in sites.origins(x)]
                if any("norm" in name for name in children) and sites.raised(factor):
                    draft.leave(node, "a modulation is not fused, since its norm is not")


class _Sites:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._flow = draft, draft.flow
        # For each site: the arguments that may be pending. It may be so itself, unless a helper's.
        self.operands: dict[Any, list[ast.expr]] = {}
        self.exposed: set[ast.AST] = set()  # the sums that must not join their norm
        self._helpers: set[ast.Call] = set()
        self._followed: dict[ast.AST, bool] = {}

    def follow(self, value: ast.AST) -> bool:
        """Take the modulations of a norm's result. False if there is none."""
        if value in self._followed:
            return self._followed[value]
        self._followed[value] = False
        for use in self._flow.consumers(value):
            parent, cast = self._flow.parents[use], self._cast_of(use)
            if use in self._flow.nested or self._is_taken_by_others(parent):
                continue
            if cast is not None and self.follow(cast):
                self._take_cast(cast)
            elif _is(parent, ast.Mult) and (factor := self.raised(_other(parent, use))):
                self._take_scaled(parent, factor)
            elif not self._take_helper(use):
                continue
            self._followed[value] = True
        return self._followed[value]

    def raised(self, factor: ast.AST, depth: int = 0) -> list[Any]:
        """The `1 + scale` that it may be, and the views of that on the way."""
        found = []
        for node in self._flow.sources(factor) if depth < 4 else ():
            if _is(node, ast.Add) and (_is_one(node.left) or _is_one(node.right)):
                found.append(node)
            elif (viewed := _viewed(node)) and (inner := self.raised(viewed, depth + 1)):
                found += [node, *inner]
        return found

    def origins(self, value: ast.AST, depth: int = 0) -> Iterator[Any]:
        """Its sources, past any casts."""
        for node in self._flow.sources(value):
            if _is_cast(node) and depth < 4:
                yield from self.origins(node.func.value, depth + 1)
            else:
                yield node

    def take_gated(self, node: Any) -> bool:
        if not _is_sum(node) or self._is_taken_by_others(node):
            return False
        products = [n for side in (node.left, node.right) for n in self.origins(side)]
        products = [n for n in products if _is(n, ast.Mult) and self._is_of_tensors(n)]
        if not products or not any(map(self._comes_from_a_child, products)):
            return False
        for product in products:
            self._take_binary(product, modulated.multiply)
        self._take_binary(node, modulated.add)
        self._take_casts_after(node)
        return True

    def take_norm(self, call: ast.Call, site: Any, sums: list[Any]) -> None:
        draft = self._draft
        new = draft.call(modulated.normalise, draft.bind(site), draft.me, call.args[0])
        self._take(call, new, call.args)
        self._take_casts_before(call.args[0])
        self._take_casts_after(call)
        for node in sums:
            self._take_binary(node, modulated.add)

    def finish(self) -> None:
        for node, operands in self.operands.items():
            if node in self._helpers:
                continue
            taken = not self.takers().isdisjoint(self._flow.consumers(node))
            if (
                taken
                and node not in self.exposed
                and deferred.can_wait(self._draft, node, operands, self.operands)
            ):
                deferred.let_wait(self._draft, node, self.takers())
            else:
                deferred.settle_at(self._draft, [node])

    def takers(self) -> set[ast.AST]:
        return {operand for operands in self.operands.values() for operand in operands}

    def _take(self, node: ast.AST, new: ast.AST | None, operands: list[ast.expr]) -> None:
        if node not in self.operands and not self._is_taken_by_others(node):
            self.operands[node] = operands
            if new is not None:
                self._draft.replace(node, new)

    def _is_taken_by_others(self, node: ast.AST) -> bool:
        return node in self._draft.replaced and node not in self.operands

    def _take_binary(self, node: Any, site: Any) -> None:
        self._take(node, self._draft.call(site, node.left, node.right), [node.left, node.right])
        self._take_casts_before(node.left)
        self._take_casts_before(node.right)

    def _take_scaled(self, product: ast.BinOp, factor: list[Any]) -> None:
        for node in factor:
            if _is(node, ast.Add):
                one, scale = (node.left, node.right)[:: 1 if _is_one(node.left) else -1]
                self._take(node, self._draft.call(modulated.one_plus, one, scale), [])
            else:
                self._take(node, None, [_viewed(node)])
        self._take_binary(product, modulated.multiply)
        for value in (product, *self._take_casts_after(product)):
            for use in self._flow.consumers(value):
                if _is_sum(total := self._flow.parents[use]) and use not in self._flow.nested:
                    self._take_binary(total, modulated.add)
                    self._take_casts_after(total)

    def _take_cast(self, call: Any) -> None:
        method = ast.Constant(call.func.attr)
        new = self._draft.call(modulated.cast, call.func.value, method, *call.args)
        new.keywords = call.keywords
        self._take(call, new, [call.func.value, *call.args])

    def _take_casts_before(self, value: ast.AST) -> None:
        for node in self._flow.sources(value):
            if _is_cast(node) and node not in self.operands and node not in self._draft.replaced:
                self._take_cast(node)
                self._take_casts_before(node.func.value)

    def _take_casts_after(self, value: ast.AST) -> list[Any]:
        casts = list(filter(None, map(self._cast_of, self._flow.consumers(value))))
        for call in casts:
            self._take_cast(call)
        return casts

    def _cast_of(self, use: ast.AST) -> Any:
        call = self._flow.method(use)[1]
        return call if _is_cast(call) and use not in self._flow.nested else None

    def _is_of_tensors(self, product: ast.BinOp) -> bool:
        """As far as one can see: neither side is a number or a setting."""
        sides = [side for side in (product.left, product.right) if is_plain_test(side)]
        names = [{n.id for n in ast.walk(side) if isinstance(n, ast.Name)} for side in sides]
        return not any(found <= {self._draft.me.id} for found in names)

    def _comes_from_a_child(self, product: ast.BinOp) -> bool:
        origins = [node for side in (product.left, product.right) for node in self.origins(side)]
        return any(self._draft.child(node) or isinstance(node, ast.Name) for node in origins)

    def _take_helper(self, use: ast.expr) -> bool:
        draft, call = self._draft, self._draft.receiver(use)
        if call is None or use not in call.args or call in draft.replaced:
            return False
        if any(isinstance(argument, ast.Starred) for argument in call.args):
            return False
        function, is_method = _callee(draft, call.func)
        if function is None or not draft.module._modules.keys().isdisjoint(
            function.__code__.co_names
        ):
            return False
        with contextlib.suppress(Mismatch, IndexError):
            text, holder = source.read(function), 0 if is_method else None
            text.require_plain(holder)
            inner = Draft(draft.module, text, draft.rules, holder=holder)
            parameter, sites = inner.parameters[call.args.index(use) + is_method], _Sites(inner)
            if sites.follow(parameter) and deferred.can_wait(inner, parameter, []):
                deferred.let_wait(inner, parameter, sites.takers())
                sites.finish()
                compiled, shown = inner.compiled()
                rewritten = source.dressed(compiled, function)
                draft.other_sources.append(shown)
                helper = modulated.Helper(function, rewritten, type(draft.module).__name__)
                new = draft.call(helper.call, call.func, *call.args)
                new.keywords = call.keywords
                self._take(call, new, [use])
                self._helpers.add(call)
                return True
        return False


def _callee(draft: Draft, node: Any) -> tuple[Any, bool]:
    """A plain function, or None; and whether it gets the module first."""
    found: Any = None
    if isinstance(node, ast.Name) and not draft.flow.is_local(node.id):
        found = draft.source.function.__globals__.get(node.id)
    elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == draft.me.id:
        found = inspect.getattr_static(type(draft.module), node.attr, None)
    is_method = isinstance(node, ast.Attribute) and not isinstance(found, staticmethod)
    found = found.__func__ if isinstance(found, staticmethod) else found
    plain = type(found) is FunctionType and found is not draft.source.function
    return found if plain and not hasattr(found, "__wrapped__") else None, is_method


def _is(node: Any, operator: type) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, operator)


def _is_sum(node: Any) -> bool:
    literal = ast.Constant, ast.Tuple, ast.List
    return _is(node, ast.Add) and not any(isinstance(s, literal) for s in (node.left, node.right))


def _is_one(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value == 1


def _is_cast(node: Any) -> bool:
    if not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") in CASTS):
        return False
    starred = any(isinstance(argument, ast.Starred) for argument in node.args)
    return not starred and all(keyword.arg == "dtype" for keyword in node.keywords)


def _viewed(node: Any) -> Any:
    if isinstance(node, ast.Subscript):
        return node.value
    unsqueezes = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "unsqueeze"
    return node.func.value if unsqueezes else None


def _other(node: Any, side: ast.AST) -> Any:
    return node.right if side is node.left else node.left


FUSION = Fusion("modulation", rewrite=_rewrite)
