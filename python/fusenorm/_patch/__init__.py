"""`patch` and `unpatch`. docs/patch.md says what is recognised, and how."""

from fusenorm._patch import forward, holders, legacy
from fusenorm._patch.examine import examine
from fusenorm._patch.report import Report

legacy.register()


def patch(model: object) -> Report:
    """Fuse what each module of the model computes, in place.

    Parameters, state-dict keys and hooks stay as they are. Print the returned report to see what
    was fused, and why the rest was not.

    Args:
        model: A module; or a trainer or a pipeline, for every model that it holds.
    """
    modules = holders.modules_of(model)
    # Children first: a module's fusions build on theirs.
    findings = [(name, module, examine(module)) for name, module in reversed(modules)][::-1]
    report = Report(
        patched={name: found.fused for name, _, found in findings if found.fused},
        skipped={n: f"{type(m).__name__}: {found.left}" for n, m, found in findings if found.left},
    )
    if getattr(model, "model_init", None) is not None:
        report.skipped["model_init"] = "the trainer builds a new model with it: patch that there"
    return report


def unpatch(model: object) -> None:
    """Give every patched module its own `forward` back. It takes what `patch` takes."""
    for _, module in holders.modules_of(model):
        forward.remove(module)
