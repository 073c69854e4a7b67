"""A `Trainer`'s own AdamW becomes ours, which also does its clipping."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._patch.analysis.modules import is_a
from fusenorm._patch.hosts import training
from fusenorm._patch.runtime.state import Settings, record_of
from fusenorm._torch import internals
from fusenorm.optim import AdamW
from fusenorm.optim._state import MASTERS, conformed

_NAMES = ("adamw_torch", "adamw_torch_fused")
_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


@dataclasses.dataclass
class _Made:
    """Of an optimiser that we have put in.

    Attributes:
        others: The model's further parameters; or None if it has some that the model has not.
    """

    count: int = -1  # of its parameters, when `others` was found
    others: list[Tensor] | None = None


_made: weakref.WeakKeyDictionary[object, _Made] = weakref.WeakKeyDictionary()


def obstacle(trainer: Any) -> str | None:
    """Why the trainer keeps the optimiser that it would have without us."""
    if not is_a(trainer, "transformers.Trainer"):
        return "it is no trainer of transformers or TRL"
    if trainer.optimizer is not None:
        return None if _ours(trainer) else "its optimiser was built before `patch`, and stays"
    built = trainer.optimizer_cls_and_kwargs is not None
    if built or not training.is_stock(trainer, "create_optimizer", "get_optimizer_cls_and_kwargs"):
        return "your own code chooses its optimiser"
    if (name := getattr(trainer.args.optim, "value", trainer.args.optim)) not in _NAMES:
        return f"its optimiser is {name!r}, and not PyTorch's AdamW"
    if (layout := training.layout(trainer)) not in (*training.WHOLE_MODELS, "FSDP2"):
        return f"it runs under {layout}"
    if trainer.args.device.type not in ("cuda", "cpu"):
        return f"it runs on {trainer.args.device.type}"
    if any(getattr(part, "sparse", False) is True for part in trainer.model.modules()):
        return "an embedding has sparse gradients"
    if not all(_is_ordinary(p) for p in trainer.model.parameters() if p.requires_grad):
        return "it trains weights that are no plain tensors of float32, float16 or bfloat16"
    return None


def _is_ordinary(weight: Tensor) -> bool:
    plain = type(weight) is internals.Parameter or internals.is_dtensor(weight)
    return plain and weight.dtype in FLOAT_DTYPES


def _settings(trainer: Any) -> Settings | None:
    record = record_of(training.patched_model(trainer))
    return None if record is None or "adamw" in record.settings.skip else record.settings


def _ours(trainer: Any) -> AdamW | None:
    optimizer = trainer.optimizer
    while is_a(optimizer, "accelerate.AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer if type(optimizer) is AdamW and optimizer in _made else None


def _watcher(trainer: Any, optimizer: AdamW | None) -> str | None:
    """Who could tell that the gradients are not clipped in memory."""
    if training.listens(trainer, *_EVENTS) or (optimizer and internals.has_step_hooks(optimizer)):
        return "a callback or a hook could see the gradients"
    if not training.is_stock(trainer, "_clip_grad_norm", "_get_grad_norm"):
        return "the trainer's clipping is your own code"
    return None


def describe(trainer: Any) -> tuple[str, str]:
    """What is fused, and why the rest is not."""
    settings = _settings(trainer) if is_a(trainer, "transformers.Trainer") else None
    if settings is None:
        return "", ""
    if reason := obstacle(trainer):
        return "", f"the trainer keeps its optimiser, since {reason}"
    name = "adamw with master weights" if (_ours(trainer) or settings).master_weights else "adamw"
    if reason := _watcher(trainer, _ours(trainer)):
        return name, f"clipping is a pass of its own, since {reason}"
    return f"{name}, which also clips", ""


def follow_settings(trainer: Any) -> None:
    """For a trainer that is patched again after its first run."""
    optimizer = _ours(trainer) if is_a(trainer, "transformers.Trainer") else None
    settings = optimizer and _settings(trainer)
    if optimizer and settings and optimizer.master_weights != settings.master_weights:
        optimizer.master_weights = settings.master_weights
        for weight, state in optimizer.state.items():
            optimizer.state[weight] = state and conformed(weight, state, settings.master_weights)


def create(trainer: Any, stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    settings, is_new = _settings(trainer), trainer.optimizer is None
    reason = obstacle(trainer) if settings and is_new else "it has one"
    if settings and is_new and settings.master_weights and reason:
        raise ValueError(f"master_weights: the trainer no longer uses our AdamW, since {reason}")
    made = stock(*args, **kwargs)
    if reason or settings is None or type(made) is not torch.optim.AdamW:
        return made
    # The groups keep all of PyTorch's keys, so that a stock trainer can resume from a checkpoint.
    defaults = [made.defaults[name] for name in ("lr", "betas", "eps", "weight_decay")]
    trainer.optimizer = AdamW(made.param_groups, *defaults, master_weights=settings.master_weights)
    # The scheduler goes on after an overflow only beside a fused optimiser, which skips by itself.
    trainer.optimizer._step_supports_amp_scaling = bool(made.defaults["fused"])
    trainer.optimizer.register_load_state_dict_pre_hook(_keep_master_weights)
    _made[trainer.optimizer] = _Made()
    return trainer.optimizer


def _keep_master_weights(optimizer: Any, saved: dict[str, Any]) -> None:
    """A run that had them goes on with them, although this call of `patch` has not asked."""
    keys = {key for key, _ in MASTERS.values()}
    optimizer.master_weights |= any(keys & state.keys() for state in saved["state"].values())


def clip(trainer: Any, stock: Callable[..., object], /, model: Module) -> object:
    optimizer = _ours(trainer) if _settings(trainer) else None
    if optimizer is None or _watcher(trainer, optimizer) or not _covers(optimizer, model):
        return stock(model)
    trainer.accelerator.unscale_gradients()
    return optimizer._clip_next_step(trainer.args.max_grad_norm)


def _covers(optimizer: AdamW, model: Module) -> bool:
    """Whether it has the very gradients that the trainer would clip. A layer may be unfrozen."""
    made, groups = _made[optimizer], [group["params"] for group in optimizer.param_groups]
    if (count := sum(map(len, groups))) != made.count:
        own, every = {p for group in groups for p in group}, set(model.parameters())
        made.count, made.others = count, list(every - own) if own <= every else None
    return made.others is not None and all(p.grad is None for p in made.others)
