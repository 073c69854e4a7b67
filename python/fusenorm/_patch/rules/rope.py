"""A call of a function that applies RoPE, with the RMSNorm of each head that may come before it."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import ModuleList

from fusenorm._base import internals
from fusenorm._patch import forward
from fusenorm._patch.draft import Draft, load
from fusenorm._patch.facts import Facts
from fusenorm._patch.rope_forms import forms_of
from fusenorm._patch.rules.norm import Affine
from fusenorm._patch.rules.norm_calls import Carry, Norms, Site

_UNCOVERED = "its RoPE has tables that need a gradient, or shapes or dtypes that we do not take"


class Heads:
    """A norm's input, on its way to RoPE. Any other use computes the norm."""

    def __init__(self, affine: Affine, x: Tensor, transposed: bool = False) -> None:
        self.affine, self.x, self.transposed = affine, x, transposed
        self.result: Tensor | None = None

    def transpose(self, *_: int) -> Any:
        if self.result is not None:
            return self.result.transpose(1, 2)
        return Heads(self.affine, self.x, not self.transposed)


def defer(site: Site, module: Any, x: Any) -> Any:
    affine = site.affine(module, x)
    if affine is None or affine.patch.centred or affine.patch.rank != 1 or x.dim() != 4:
        return site.normalise(module, Carry(), x)
    return Heads(affine, x)


def settle(value: Any) -> Any:
    if type(value) is not Heads:
        return value
    if value.result is None:
        y = value.affine.normalise(value.x)
        value.result = y.transpose(1, 2) if value.transposed else y
    return value.result


class Rotation:
    def __init__(self, as_written: Any, facts: Facts, count: int, forms: Any, dense: bool) -> None:
        self.as_written, self.facts, self.forms, self.dense = as_written, facts, forms, dense
        self.count = count  # of the tensors of heads, which the tables follow

    def rotate(self, module: Any, cache: Any, *values: Any) -> Any:
        results, count = None, self.count
        if self.facts.hold(module, warns=True):
            stored = cache is not None and not module.training
            results = self._fused(values[0], values[count - 1], values[count:], stored)
            if results is None and getattr(values[-1], "dtype", None) != torch.float64:
                forward.warn_of_fallback(type(module).__name__, _UNCOVERED)
        if results is None:
            return self.as_written(*[settle(value) for value in values])
        results = tuple([x.contiguous() for x in results]) if self.dense else results
        return results[0] if count == 1 else results

    def _fused(self, q: Any, k: Any, tables: Any, stored: bool) -> Any:
        """With one tensor of heads, k is q."""
        x, table = q.x if type(q) is Heads else q, tables[0]
        if not (isinstance(x, Tensor) and _are_alike(table, tables[-1])):
            return None
        form = self.forms.get((x.dim(), table.dim()))
        if form is None:
            return None
        dtype, first = x.dtype, form.heads_first
        narrow = internals.is_autocast(x) and dtype == torch.get_autocast_dtype(x.device.type)
        if not form.regroups and _can_join(q, k) and (narrow or q.affine.dtype == dtype):
            norms, given = (q.affine, k.affine), q.affine.dtype
            q = x if q.transposed == first else x.transpose(1, 2)
            k = k.x if k.transposed == first else k.x.transpose(1, 2)
        else:
            norms, q, k = None, settle(q), settle(k)
            if not isinstance(k, Tensor) or k.dim() != q.dim():
                return None
            given, narrow = q.dtype, narrow and q.dtype == dtype
            q, k = (q.transpose(1, 2), k.transpose(1, 2)) if first else (q, k)

        wanted = form.dtypes.get((given, table.dtype))
        if wanted is None:
            return None
        cos, sin = form.cos_and_sin(tables)
        if not _fit(q, k, cos, form.partial):
            return None
        widens = wanted != q.dtype
        if widens and not narrow:
            if norms is not None:
                return None
            q, k = q.to(wanted), k.to(wanted)
        results = form.apply(q, k if self.count == 2 else None, cos, sin, norms)
        # Attention would round them next. A cache that is read later keeps the model's dtype.
        return tuple([y.to(wanted) for y in results]) if widens and stored else results


def _are_alike(cos: Any, sin: Any) -> bool:
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        return False
    constant = not (cos.requires_grad or sin.requires_grad)
    return constant and cos.dtype == sin.dtype and cos.shape == sin.shape


def _can_join(q: Any, k: Any) -> bool:
    if not (type(q) is Heads and type(k) is Heads and q.result is None and k.result is None):
        return False
    return q.affine.formula == k.affine.formula and q.affine.dtype == k.affine.dtype


def _fit(q: Tensor, k: Tensor, cos: Tensor, partial: bool) -> bool:
    """The heads have one or two dimensions of tokens, and the table no more."""
    ours, others, angles = q.shape, k.shape, cos.shape
    if (
        q.dtype != k.dtype
        or ours[0] != others[0]
        or ours[-3] != others[-3]
        or ours[-1] != others[-1]
    ):
        return False
    if angles[-1] % 2 or not (angles[-1] == ours[-1] or (partial and angles[-1] < ours[-1])):
        return False
    batch = len(angles) == 2 or angles[0] == 1 or angles[0] == ours[0]
    return batch and (angles[-2] == ours[-3] or angles[-2] == 1)


def rewrite(draft: Draft, norms: Norms) -> None:
    named = [call for call in draft.calls if is_named_for_it(_last_name(call.func))]
    sites = {call: site for call in named if (site := _site(draft, call)) is not None}
    heads = {value: call for call, site in sites.items() for value in _values(call)[: site.count]}
    deferred = [call for call in list(norms.sites) if _defer(draft, norms, call, heads)]
    caches = [p.arg for p in draft.parameters if re.search("cache$|past", p.arg)]
    cache = next((load(n) for n in caches if n != "use_cache"), ast.Constant(None))
    for call, site in sites.items():
        draft.replace(call, draft.call(site.rotate, draft.me, cache, *_values(call)))
        reached = {use for norm in deferred for use in _past_transposes(draft, norm)}
        joined = set(_values(call)[: site.count]) <= reached
        draft.fused.append("qk_norm_rope" if joined else "RoPE of q and k")
    if not any(isinstance(child, ModuleList) for child in draft.module.children()):
        # A module that makes the tables has such a name too, and so may a stack's own method.
        for call in named:
            fused = sites or draft.fused  # the latter, so far, by a method that it calls
            own = getattr(getattr(call.func, "value", None), "id", "") == draft.me.id
            if call not in sites and not (fused and own) and call.args:
                draft.leave(call, "RoPE is not fused: this is no function with a form that we know")


def is_named_for_it(name: str) -> bool:
    """A name only nominates a call. The probe decides."""
    return re.search(r"rotar|rotat|(?<![a-z])rope", name.lower()) is not None


def _last_name(function: ast.expr) -> str:
    return getattr(function, "id", None) or getattr(function, "attr", "")


def _values(call: ast.Call) -> list[ast.expr]:
    values = [*call.args, *(keyword.value for keyword in call.keywords)]
    return [value for value in values if not _is_literal(value)]


def _is_literal(node: ast.expr) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _past_transposes(draft: Draft, value: ast.AST) -> Iterator[Any]:
    for use in draft.flow.consumers(value):
        name, call = draft.flow.method(use)
        dims = sorted(map(ast.unparse, call.args)) if name == "transpose" and call else []
        yield from _past_transposes(draft, call) if dims == ["1", "2"] else [use]


def _defer(draft: Draft, norms: Norms, call: ast.Call, heads: dict[ast.expr, ast.Call]) -> bool:
    uses, site = set(_past_transposes(draft, call)), norms.sites[call]
    patch = draft.patch_of(site.name)
    read = all(isinstance(getattr(use, "ctx", ast.Load()), ast.Load) for use in uses)
    if not (uses & heads.keys() and read) or site.overwritten or patch.centred or patch.rank != 1:
        return False
    if any(draft.flow.context(use) is not draft.flow.context(call) for use in uses):
        return False
    del norms.sites[call]
    draft.replace(call, draft.call(defer, draft.bind(site), draft.me, call.args[0]))
    for use in uses - heads.keys():
        draft.wrap(use, lambda node: draft.call(settle, node))
    return True


def _site(draft: Draft, call: ast.Call) -> Rotation | None:
    roots = [node.id for node in ast.walk(call.func) if isinstance(node, ast.Name)]
    values = _values(call)
    unpacks = any(isinstance(a, ast.Starred) for a in call.args)
    unpacks = unpacks or any(keyword.arg is None for keyword in call.keywords)
    if unpacks or not 2 <= len(values) <= 4 or any(map(draft.flow.is_local, roots)):
        return None
    names = {value: load(f"_fusenorm_argument_{i}") for i, value in enumerate(values)}
    keywords = [ast.keyword(k.arg, names.get(k.value, k.value)) for k in call.keywords]
    body = ast.Call(call.func, [names.get(a, a) for a in call.args], keywords)
    function = draft.source.expression(
        ast.copy_location(body, call), [n.id for n in names.values()]
    )
    draft.facts.append(facts := Facts(None, function))
    results = draft.flow.target(call)
    uses = [u for name in getattr(results, "elts", [call]) for u in draft.flow.consumers(name)]
    dense = any(draft.flow.method(use)[0] == "view" for use in uses)
    for count in (2, 1):
        if forms := forms_of(function, count, len(values) - count):
            return Rotation(function, facts, count, forms, dense)
    return None
