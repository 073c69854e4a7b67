"""`patch` and `unpatch`. docs/patch.md says what is recognised, and how."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch.nn import Module

from fusenorm._base import checks
from fusenorm._patch import attention, forward, gated_norm, layer, mlp, norm, probe
from fusenorm._patch.report import Report


class _Kind(NamedTuple):
    is_candidate: Callable[[Module], bool]
    match: Callable[[Module], Any]
    patch: Callable[[Module, Any], forward.Patch[Any]]


_KINDS = (
    _Kind(gated_norm.is_candidate, gated_norm.match, gated_norm.GatedNormPatch),
    _Kind(norm.is_candidate, norm.match, norm.NormPatch),
    _Kind(mlp.is_candidate, mlp.match, mlp.MlpPatch),
    _Kind(attention.is_candidate, attention.match, attention.AttentionPatch),
    _Kind(layer.is_candidate, layer.match, layer.LayerPatch),
)


def patch(model: Module) -> Report:
    """Give each module that computes one of our formulas a fused `forward`, in place.

    Parameters, state-dict keys and hooks stay as they are. Print the returned report to see what
    was patched, and why other modules were not.
    """
    modules = _modules(model)
    verdicts: dict[Hashable, Any] = {}
    texts: dict[str, tuple[bool, str]] = {}
    # Children first: attention and layers build on their norms' patches.
    for name, module in reversed(modules):
        try:
            if found := _patched(module, verdicts):
                texts[name] = True, str(found.match)
        except probe.Mismatch as reason:
            texts[name] = False, f"{type(module).__name__}: {reason}"
    ordered = [(name, *texts[name]) for name, _ in modules if name in texts]
    return Report(
        patched={name: text for name, done, text in ordered if done},
        skipped={name: text for name, done, text in ordered if not done},
    )


def unpatch(model: Module) -> None:
    """Give every patched module of the model its own `forward` back."""
    for _, module in _modules(model):
        forward.remove(module)


def _modules(model: Module) -> list[tuple[str, Module]]:
    if not isinstance(model, Module):
        raise checks.wrong_type("model", "a torch.nn.Module", model)
    return list(model.named_modules())


def _patched(module: Module, verdicts: dict[Hashable, Any]) -> forward.Patch[Any] | None:
    """The module's patch, or None if it is nothing like what we fuse."""
    if type(module).__module__.startswith("fusenorm."):
        return None
    if existing := forward.installed(module):
        return existing
    kind = next((kind for kind in _KINDS if kind.is_candidate(module)), None)
    if kind is None:
        if norm.is_named_like_one(module):
            raise probe.Mismatch("its parameters or arguments are not those of a norm that we have")
        return None
    if forward.is_replaced(module):
        raise probe.Mismatch("other code has replaced its forward")
    key = probe.fingerprint(module)
    if key not in verdicts:
        verdicts[key] = probe.verdict(kind.match, module)
    if isinstance(verdicts[key], probe.Mismatch):
        raise verdicts[key]
    return forward.install(kind.patch(module, verdicts[key]))
