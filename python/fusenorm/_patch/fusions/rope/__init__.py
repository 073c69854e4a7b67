"""A call of a function that applies RoPE, with the RMSNorm of each head that may come before it."""

import ast
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import ModuleList

from fusenorm._patch.analysis.draft import Draft, load
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.analysis.source import codes_in
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.norm.calls import Norms
from fusenorm._patch.fusions.rope.forms import OPERATORS, forms_of
from fusenorm._patch.fusions.rope.sites import Joined, Rotation, defer
from fusenorm._patch.probing.facts import Imported
from fusenorm._patch.probing.watch import Probe
from fusenorm._patch.runtime import deferred, joins

_UNKNOWN = "this is no function with a form that we know"


def _rewrite(draft: Draft) -> None:
    norms, reasons = draft.shared(Norms), {}
    named = [call for call in draft.calls if is_named_for_it(_last_name(call.func))]
    sites = {}
    for call in named:
        try:
            sites[call] = _site(draft, call)
        except Mismatch as reason:
            reasons[call] = str(reason)
    heads = {value for call, site in sites.items() for value in _values(call)[: site.count]}
    single = {_values(call)[0] for call, site in sites.items() if site.count == 1}
    parts = {call: _joined_parts(draft, call) if s.count == 1 else [] for call, s in sites.items()}
    takers = heads.union(*parts.values())
    waiting = [
        call for call in list(norms.sites) if _defer(draft, norms, call, heads, single, takers)
    ]
    caches = [p.arg for p in draft.parameters if re.search("cache$|past", p.arg)]
    own = any("cache" in node.attr for node in draft.live if draft.is_own(node))
    cache = next((load(n) for n in caches if n != "use_cache"), ast.Constant(own or None))
    for call, site in sites.items():
        method = site.rotate_later if parts[call] else site.rotate
        draft.replace(call, draft.call(method, draft.me, cache, *_values(call)))
        if parts[call]:
            deferred.let_wait(draft, call, parts[call])
        for part in parts[call]:
            joins.rewrite(draft, joins.call_around(draft, part))
        reached = {use for norm in waiting for use in _reach(draft, norm, single)}
        joined = set(_values(call)[: site.count]) <= reached
        draft.fused.append("qk_norm_rope" if joined else "RoPE of q and k")
    stacks = any(isinstance(child, ModuleList) for child in draft.module.children())
    if not stacks or hasattr(draft.module, "processor"):
        # A module that makes the tables has such a name too, and so may a stack's own method.
        for call in named:
            fused = sites or draft.fused  # the latter, so far, by a method that it calls
            own = getattr(getattr(call.func, "value", None), "id", "") == draft.me.id
            if call not in sites and not (fused and own) and call.args:
                draft.leave(call, f"RoPE is not fused: {reasons[call]}")


def is_named_for_it(name: str) -> bool:
    """A name only nominates a call. The probe decides."""
    return re.search(r"rotar|rotat|(?<![a-z])rope", name.lower()) is not None


def _last_name(function: ast.expr) -> str:
    return getattr(function, "id", None) or getattr(function, "attr", "")


def _values(call: ast.Call) -> list[ast.expr]:
    values = [*call.args, *(keyword.value for keyword in call.keywords)]
    return [v.value if isinstance(v, ast.Starred) else v for v in values if not _is_literal(v)]


def _is_literal(node: ast.expr) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _joined_parts(draft: Draft, call: ast.Call) -> list[Any]:
    """The uses of its result that are parts of a concatenation, if it can wait for those."""
    parts = [use for use in draft.flow.consumers(call) if joins.call_around(draft, use)]
    others = [other for other in draft.calls if is_named_for_it(_last_name(other.func))]
    return parts if parts and deferred.can_wait(draft, call, _values(call), others) else []


def _join_of(draft: Draft, use: ast.AST, single: set[ast.expr]) -> Any:
    """The concatenation of tokens that this is a part of, if RoPE reads that."""
    call = joins.call_around(draft, use)
    fits = call is not None and joins.dim_of(call) == 1
    return call if fits and not single.isdisjoint(draft.flow.consumers(call)) else None


def _past_transposes(draft: Draft, value: ast.AST) -> Iterator[Any]:
    for use in draft.flow.consumers(value):
        name, call = draft.flow.method(use)
        dims = sorted(map(ast.unparse, call.args)) if name == "transpose" and call else []
        yield from _past_transposes(draft, call) if dims == ["1", "2"] else [use]


def _reach(draft: Draft, value: ast.AST, single: set[ast.expr]) -> Iterator[Any]:
    for use in _past_transposes(draft, value):
        call = _join_of(draft, use, single)
        yield from [use] if call is None else draft.flow.consumers(call)


def _defer(draft: Draft, norms: Norms, call: Any, heads: Any, single: Any, takers: Any) -> bool:
    uses, site = set(_reach(draft, call, single)), norms.sites[call]
    patch = norms.patch(site)
    read = all(isinstance(getattr(use, "ctx", ast.Load()), ast.Load) for use in uses)
    if not (uses & heads and read) or site.overwritten or patch.centred or patch.rank != 1:
        return False
    if any(draft.flow.context(use) is not draft.flow.context(call) for use in uses):
        return False
    del norms.sites[call]
    draft.replace(call, draft.call(defer, draft.bind(site), draft.me, call.args[0]))
    for join in filter(None, (_join_of(draft, u, single) for u in _past_transposes(draft, call))):
        joins.rewrite(draft, join, Joined)
        deferred.settle_at(draft, set(draft.flow.consumers(join)) & takers - single)
    deferred.settle_at(draft, uses - takers)
    return True


def _local_function(draft: Draft, node: Any) -> dict[str, Any]:
    """By its name, if this is imported in here, or defined in here and reads no local variable."""
    tree, *more = list(draft.flow.definitions(node) if isinstance(node, ast.Name) else ()) or [node]
    statement = draft.flow.parents[tree] if isinstance(tree, ast.alias) and not more else None
    if isinstance(tree, ast.alias) and isinstance(statement, ast.ImportFrom):
        path = "." * statement.level + (statement.module or "")
        package = draft.source.function.__globals__.get("__package__")
        home = sys.modules.get(importlib.util.resolve_name(path, package))
        return {node.id: Imported(home, tree.name)} if home and hasattr(home, tree.name) else {}
    if more or not isinstance(tree, ast.FunctionDef) or tree.decorator_list or tree.args.defaults:
        return {}
    codes = [c for c in codes_in(draft.source.function.__code__) if c.co_firstlineno == tree.lineno]
    closed = codes and not (any(code.co_freevars for code in codes) or tree.args.kwonlyargs)
    return {tree.name: draft.source.compiled(tree, {})} if closed else {}


def _site(draft: Draft, call: ast.Call) -> Rotation:
    inner, values = _local_function(draft, call.func), _values(call)
    roots = {node.id for node in ast.walk(call.func) if isinstance(node, ast.Name)} - inner.keys()
    starred = [a.value for a in call.args if isinstance(a, ast.Starred)]
    unpacks = starred not in ([], values[-1:]) or any(k.arg is None for k in call.keywords)
    if unpacks or not 2 <= len(values) <= 4 or any(map(draft.flow.is_local, roots)):
        raise Mismatch(_UNKNOWN)
    names = {value: load(f"_fusenorm_argument_{i}") for i, value in enumerate(values)}
    keywords = [ast.keyword(k.arg, names.get(k.value, k.value)) for k in call.keywords]
    arguments = [
        ast.Starred(names[a.value], ast.Load()) if isinstance(a, ast.Starred) else names.get(a, a)
        for a in call.args
    ]
    body = ast.copy_location(ast.Call(call.func, arguments, keywords), call)
    function = draft.source.expression(body, [n.id for n in names.values()], **inner)
    results = draft.flow.target(call)
    uses = [u for name in getattr(results, "elts", [call]) for u in draft.flow.consumers(name)]
    dense = any(draft.flow.method(use)[0] == "view" for use in uses)
    switches = any(
        "autocast" in ast.unparse(n) for w in draft.live for n in getattr(w, "items", ())
    )

    def apart(*values: Any) -> Any:
        return function(*values[:-2], values[-2:])

    ways: list[tuple[Callable[..., object], int, int]]
    ways = [(function, count, len(values) - count) for count in (() if starred else (2, 1))]
    ways += [(apart, len(values) - 1, 2)] * (len(values) < 4)
    probe = Probe(OPERATORS)
    found = next(((way, forms) for way in ways if (forms := forms_of(probe, *way))), None)
    facts = probe.note_facts(draft, None, function)
    if found is None:
        raise Mismatch(probe.reason or _UNKNOWN)
    if probe.wrote or probe.pins_width or probe.purity.asks_about_autocast:
        raise Mismatch("it writes to an input, or branches on the width or on autocast")
    (called, count, _), forms = found
    return Rotation(
        called, facts, count, forms, dense, switches, function if called is apart else None
    )


FUSION = Fusion("rope", rewrite=_rewrite)
