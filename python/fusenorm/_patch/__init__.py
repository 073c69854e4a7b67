"""`patch`, `unpatch` and `report`. docs/patch.md says what is recognised, and how."""

from collections.abc import Iterable

from torch.nn import Module

from fusenorm._base import checks
from fusenorm._patch import driver, install, narrowing, remedies, reports, skipping
from fusenorm._patch.fusions import graphs as replays
from fusenorm._patch.fusions import loss
from fusenorm._patch.fusions.padding import promises
from fusenorm._patch.fusions.padding.rows import Gathers
from fusenorm._patch.hosts import holders, optimizers, trainers, trl
from fusenorm._patch.reports import Report
from fusenorm._patch.runtime.state import Settings, offer, record_of

_OWN_LOOP = (
    "The loss is fused only in a call that passes labels to the model. If your loop computes it"
    " from the logits, call `fusenorm.cross_entropy` there."
)


def patch(
    model: object,
    *,
    keep_logits: bool = True,
    keep_padding: bool = True,
    graphs: bool = True,
    fp8: bool = False,
    master_weights: bool = False,
    skip: Iterable[str] = (),
) -> Report:
    """Fuse what each module of the model computes, in place.

    Parameters, state-dict keys and hooks stay as they are. Print the returned report to see what
    was fused, and why the rest was not. Patching again changes the settings.

    Args:
        model: A module; or a trainer or a pipeline, for every model that it holds.
        keep_logits: If false, a call that is given labels never holds the whole logits, and its
            `.logits` is None.
        keep_padding: If false, every call without a cache drops the positions that its
            `attention_mask` marks 0, and has zeros there. If true, they are dropped only where
            nobody could see them.
        graphs: Whether layers and decoding steps are replayed from CUDA graphs, where that is safe
            and the host would limit them.
        fp8: Whether the products of the blocks' linear layers and experts run in FP8. Heads,
            embeddings, routers, adapters and the last of 16 or more blocks do not. In a trainer it
            covers the trained model and its reference.
        master_weights: For a trainer: whether its AdamW lets 16-bit weights train as their float32
            copies would.
        skip: What is to run as written. Each entry is a fusion, such as "rope" or "loss", or an
            `fnmatch` pattern of module names, such as "*.layers.0". With "fp8:" before it, a
            pattern keeps its modules fused, but in 16 bits.
    """
    checks.flag("keep_logits", keep_logits)
    checks.flag("keep_padding", keep_padding)
    checks.flag("graphs", graphs)
    checks.flag("fp8", fp8)
    checks.flag("master_weights", master_weights)
    modules = holders.modules_of(model)
    common = Settings(keep_logits, keep_padding, graphs, master_weights)
    settings, wide = skipping.settings_of(modules, skip, common)
    if master_weights:
        skips = any("adamw" in own.skip for own in settings.values())
        if reason := "`skip` names 'adamw'" if skips else optimizers.obstacle(model):
            raise ValueError(f"master_weights: expected a trainer with its own AdamW, but {reason}")
    if fp8 and any("linear" in own.skip for own in settings.values()):
        raise ValueError("fp8: expected the fusion 'linear', in which it runs, but `skip` names it")
    narrowing.mark(modules, narrowing.chosen(model, modules, wide) if fp8 else set())
    children = {child for _, module in modules for child in module.children()}
    roots = {m for m in settings if m not in children or loss.is_expected_of(m) or trl.wraps(m)}
    driver.patch_all(settings, roots)
    for module in roots:
        install.edit(module, trl.edits(module, settings[module]))
    install.enter(model)
    optimizers.follow_settings(model)
    return report(model)


def unpatch(model: object) -> None:
    """Undo all that `patch` did. It takes what `patch` takes."""
    modules = holders.modules_of(model)
    narrowing.mark(modules, set())
    for _, module in modules:
        install.remove(module)
    install.leave(model)


def report(model: object) -> Report:
    """The report that `patch` returned, as it stands now. It takes what `patch` takes."""
    modules = holders.modules_of(model)
    found = reports.of(modules)
    records = [record for _, module in modules if (record := record_of(module)) is not None]
    if not records:
        raise checks.wrong_value(
            "model", "one that fusenorm.patch has patched", "one that it has not"
        )
    if reason := trainers.own_loss(model):
        found._without_losses(reason)
    if reason := trainers.padded(model):
        found.skipped["padding"] = reason
    fused, left = optimizers.describe(model)
    found._notes.extend([f"The optimiser is {fused}."] if fused else [])
    found.skipped.update({"optimizer": left} if left else {})
    if getattr(model, "model_init", None) is not None:
        found.skipped["model_init"] = "the trainer builds a new model with it: patch that there"
    drops = any(not record.settings.keep_logits for record in records)
    if drops and not any(loss.has_loss(record.finding) for record in records):
        found.skipped["keep_logits"] = "no module computes a loss over a vocabulary that we know"
    drops = any(not record.settings.keep_padding for record in records)
    if drops and not any(offer(record.patch, Gathers) for record in records):
        found.skipped["keep_padding"] = promises.NO_STACK
    if replays.has_no_stack([module for _, module in modules]):
        found.skipped["graphs"] = "no `for` loop runs through a list of layers whose norms we know"
    remedies.add_to(found.skipped, dict(modules))
    if isinstance(model, Module) and "cross_entropy" in str(found.patched.values()):
        found._notes.append(_OWN_LOOP)
    return found
