"""The convolution and the recurrence of a hybrid layer, where transformers' code calls them.

sites.py takes the calls, once proof.py has compared each function with its form in forms.py. A
replayed decoding step runs those in steps.py. gates.py has the expressions around the calls.
"""

import ast
import functools
from typing import Any

from torch.nn import Module

from fusenorm._patch.analysis import source
from fusenorm._patch.analysis.draft import Draft, load
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.mixer import gates
from fusenorm._patch.fusions.mixer.proof import FORMS, MASKING, prove
from fusenorm._patch.fusions.mixer.sites import Around, Mixes, Proved, Site, home

MASK = "attention_mask"
_AROUND = ("causal_conv1d_forward", "mamba2_scan_forward")
_PLACEHOLDER = "mamba2_split_conv1d_scan_combined"  # which does nothing without mamba-ssm
_PASSED = ("_fusenorm_module", "_fusenorm_mask")


def _is_still(variables: dict[str, Any], name: str, called: object, _: Module) -> bool:
    return variables.get(name) is called


def _around(draft: Draft, site: Around) -> Around:
    text = source.read(site.function)
    text.require_plain(None)
    inner = Draft(draft.module, text, draft.rules, holder=None)
    site.inner = _place_sites(inner, *map(load, _PASSED))
    signature = ast.parse(f"def f({ast.unparse(text.tree.args)}): pass").body[0].args  # type: ignore[attr-defined]
    signature.kwonlyargs += map(ast.arg, _PASSED)
    signature.kw_defaults += None, None
    inner.replace(text.tree.args, signature)
    new, shown = inner.compiled()
    draft.fused += inner.fused
    draft.left += inner.left
    draft.facts += inner.facts
    draft.other_sources.append(shown)
    site.rewritten = source.dressed(new, site.function)
    return site


def _site(draft: Draft, name: str) -> Site:
    """Raises Mismatch."""
    variables = draft.source.function.__globals__
    draft.facts.append(functools.partial(_is_still, variables, name, variables.get(name)))
    if name in _AROUND:
        return _around(draft, Around(variables, name))
    if name == _PLACEHOLDER:
        site = Site(variables, name)
        body = source.read(site.function).tree.body
        if [ast.unparse(s) for s in body if not isinstance(s, ast.Expr)] != ["return None"]:
            raise Mismatch("it computes something that we do not know")
        return site
    site = Proved(variables, name, FORMS[name])
    for pair in site.helpers:
        draft.facts.append(functools.partial(_is_still, site.function.__globals__, *pair))
        if not home(pair[1]).startswith("transformers."):
            raise Mismatch(f"its `{pair[0]}` is not transformers' own function")
    prove(name, site.function, *dict(site.helpers).values())
    draft.fused += filter(None, [site.form.operation])
    return site


def _uses(draft: Draft) -> list[ast.Name]:
    """In any branch, since a setting may change."""
    known = {*FORMS, _PLACEHOLDER, *_AROUND * draft.is_forward}
    names = [n for s in draft.source.tree.body for n in ast.walk(s) if isinstance(n, ast.Name)]
    return [n for n in names if n.id in known and not draft.flow.is_local(n.id)]


def _place_sites(draft: Draft, module: ast.expr, mask: ast.expr) -> Mixes | None:
    flow, uses = draft.flow, _uses(draft)
    sites, calls = dict[str, Site](), dict[ast.Call, str]()
    for use in uses:
        call = flow.parents[use]
        if not isinstance(call, ast.Call) or call.func is not use or use in flow.nested:
            continue
        try:
            site = sites[use.id] = sites.get(use.id) or _site(draft, use.id)
        except Mismatch as reason:
            if use.id not in (MASKING, _PLACEHOLDER):
                draft.leave(call, f"{use.id} is not fused: {reason}")
        else:
            draft.route(call, site, module, mask)
            calls[call] = use.id
    if len(calls) < len(uses) or any(isinstance(s, Around) and not s.inner for s in sites.values()):
        return None
    gates.rewrite(draft, [call for call, name in calls.items() if "delta_rule" in name])
    return Mixes(sites)


def _rewrite(draft: Draft) -> None:
    if {use.id for use in _uses(draft)} <= {MASKING}:
        return
    has_mask = any(parameter.arg == MASK for parameter in draft.parameters)
    mask = draft.variable(load(MASK)) if has_mask else ast.Constant(None)
    if (mixes := _place_sites(draft, draft.me, mask)) and has_mask and draft.is_bare:
        draft.offers[Mixes] = mixes


FUSION = Fusion("mixer", rewrite=_rewrite)
