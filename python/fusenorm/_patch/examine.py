"""Decides what one module is, and installs its patch."""

from typing import Any

import torch
from torch.nn import Module, ModuleList

from fusenorm._patch import forward, probe, rewrite
from fusenorm._patch.facts import Facts
from fusenorm._patch.report import Finding, Mismatch
from fusenorm._patch.rules import experts, gated_norm, lora, norm

_CONTAINERS = (Module.__module__, ModuleList.__module__)
_leaves: dict[object, list[tuple[Facts, Finding]]] = {}


def examine(module: Module) -> Finding:
    """Its children must have been examined."""
    try:
        with probe.isolated():
            finding = _finding(module)
    except Mismatch as reason:
        finding = Finding(left=str(reason))
    if finding.patch is None:
        forward.remove(module)
    elif forward.can_install(module):
        forward.install(module, finding.patch)
    else:
        return Finding(left="other code has replaced its forward: patch before that code runs")
    return finding


def _finding(module: Module) -> Finding:
    kind = type(module)
    if kind.__module__.startswith("fusenorm.") or isinstance(module, torch.jit.ScriptModule):
        return Finding()
    if lora.is_candidate(module):
        return lora.examine(module)
    for rule in (gated_norm, norm):
        if rule.is_candidate(module):
            return _leaf(rule, module)
    if norm.is_named_like_one(module):
        raise Mismatch("its parameters or arguments are not those of a norm that we have")
    if experts.is_candidate(module):
        return experts.examine(module)
    return _rewritten(module)


def _leaf(rule: Any, module: Module) -> Finding:
    tensors = probe.own_tensors(module).items()
    shapes = tuple((name, probe.shape_of(tensor)) for name, tensor in tensors)
    known = _leaves.setdefault((type(module), shapes), [])
    for facts, finding in known:
        if facts.hold(module):
            return finding
    facts = Facts(module)
    try:
        finding = rule.examine(module, facts)
    except Mismatch as reason:
        finding = Finding(left=str(reason))
    known.append((facts, finding))
    return finding


def _rewritten(module: Module) -> Finding:
    children = list(module.children())
    if not children or type(module).forward.__module__ in _CONTAINERS:
        return Finding()
    try:
        return rewrite.examine(module, type(module).forward)
    except Mismatch:
        # Unread, a forward is worth a line in the report only if its children suggest a fusion.
        norms = any(isinstance(forward.installed(child), norm.NormPatch) for child in children)
        if norms or sum(map(probe.is_dense, children)) > 1 or "lm_head" in module._modules:
            raise
    return Finding()
