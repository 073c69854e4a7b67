"""Which models keep their norms' results for backward, where others compute them again.

That costs a small model almost 1% of a step. So one that holds its logits keeps the results too, if
they all are no larger than those: the loss's gradient then takes the logits' place, which wins back
all or most of that memory.
"""

import math

from torch.nn import Module

from fusenorm._patch import forward, probe, wrappers
from fusenorm._patch.report import Finding
from fusenorm._patch.rules.norm import NormPatch

KEEPS = "_fusenorm_keeps_norms"  # an attribute of each patched module of such a model


def settle(findings: dict[Module, Finding], keep_logits: bool) -> None:
    for module in findings:
        vars(module).pop(KEEPS, None)
    for model, finding in findings.items():
        if not (keep_logits and finding.heads) or any(wrappers.by_trl(model)):
            continue  # TRL's trainers make no logits
        patched = [module for module in model.modules() if forward.installed(module)]
        classes = max(getattr(getattr(model, name), "out_features", 0) for name in finding.heads)
        if 0 < sum(map(_width, patched)) <= classes:
            for module in patched:
                vars(module)[KEEPS] = True


def _width(module: Module) -> int:
    """Of a norm, as far as its parameters show."""
    tensors = probe.own_tensors(module).values()
    widths = [math.prod(probe.shape_of(tensor)) for tensor in tensors]
    return max(widths, default=0) if type(forward.installed(module)) is NormPatch else 0
