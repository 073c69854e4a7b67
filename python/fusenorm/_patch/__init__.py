"""`patch` and `unpatch`. docs/patch.md says what is recognised, and how."""

from fusenorm._base import checks
from fusenorm._patch import forward, holders, keeping, legacy, logits, trl_head
from fusenorm._patch.examine import examine
from fusenorm._patch.report import Report
from fusenorm._patch.rules import loss

legacy.register()


def patch(model: object, *, keep_logits: bool = True) -> Report:
    """Fuse what each module of the model computes, in place.

    Parameters, state-dict keys and hooks stay as they are. Print the returned report to see what
    was fused, and why the rest was not.

    Args:
        model: A module; or a trainer or a pipeline, for every model that it holds.
        keep_logits: If false, a call that is given labels never holds the whole logits, and its
            `.logits` is None. Patching again changes the setting.
    """
    checks.flag("keep_logits", keep_logits)
    modules = holders.modules_of(model)
    # Children first: a module's fusions build on theirs.
    examined = {module: examine(module) for _, module in reversed(modules)}
    with_loss = {module for module, found in examined.items() if found.has_loss()}
    findings = []
    for name, module in modules:
        found = trl_head.settled(module, loss.settled(module, examined[module], keep_logits))
        if (
            not found.left
            and loss.is_expected_of(module)
            and with_loss.isdisjoint(module.modules())
        ):
            found = found.adding(left="its loss is no call of a cross-entropy that we know")
        findings.append((name, module, found))
    keeping.settle(examined, keep_logits)
    report = Report(
        patched={name: found.fused for name, _, found in findings if found.fused},
        skipped={n: f"{type(m).__name__}: {found.left}" for n, m, found in findings if found.left},
    )
    if getattr(model, "model_init", None) is not None:
        report.skipped["model_init"] = "the trainer builds a new model with it: patch that there"
    if not (keep_logits or with_loss):
        report.skipped["keep_logits"] = "no module computes a loss over a vocabulary that we know"
    return report


def unpatch(model: object) -> None:
    """Give every patched module its own `forward` back. It takes what `patch` takes."""
    for _, module in holders.modules_of(model):
        forward.remove(module)
        trl_head.remove(module)
        for setting in (logits.DROPS, keeping.KEEPS):
            vars(module).pop(setting, None)
