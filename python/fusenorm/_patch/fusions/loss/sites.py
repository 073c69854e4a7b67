"""The sites that take the place of a call of a loss: transformers' own, or PyTorch's."""

import contextlib
import math
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import CrossEntropyLoss, Module, functional

from fusenorm._ops.loss.in_place import cross_entropy
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions.loss.heads import is_told_to_drop
from fusenorm._patch.fusions.loss.logits import Logits, is_ordinary, whole
from fusenorm._patch.probing import samples
from fusenorm._patch.probing.watch import Probe
from fusenorm._patch.runtime.guards import has_hooks
from fusenorm._patch.runtime.state import CHANGED, ran_fused, ran_unfused, record_of
from fusenorm._torch import internals

_PARAMETERS = (
    "logits",
    "labels",
    "vocab_size",
    "num_items_in_batch",
    "ignore_index",
    "shift_labels",
)
_OPERATORS = "_log_softmax nll_loss_forward constant_pad_nd"
_CROSS_ENTROPY, _CRITERION = functional.cross_entropy, CrossEntropyLoss.forward


def _fused(logits: Any, labels: Any, reduction: Any, **options: Any) -> Tensor | None:
    """None for tensors that we do not take, or that the original will refuse."""
    if not (isinstance(logits, Logits) or is_ordinary(logits)) or type(labels) is not Tensor:
        return None
    if labels.dtype != torch.int64 or labels.numel() != math.prod(logits.shape[:-1]):
        return None
    if isinstance(logits, Logits):
        return logits.cross_entropy(labels, reduction, **options)
    return cross_entropy(logits, labels.reshape(logits.shape[:-1]), reduction=reduction, **options)


class Calls:
    """What a module's eager calls have shown so far."""

    trains = False
    has_loss = False


def note_call(module: Module) -> None:
    training = not internals.is_dynamo_compiling() and torch.is_grad_enabled()
    if training and (record := record_of(module)) is not None:
        record.kept(Calls).trains = True


class Site:
    """Its arguments are the module, whether a head hands it `Logits`, and the call as written."""

    def __call__(
        self, module: Any, has_head: bool, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Logits)]
        for logits in given:
            logits.head.has_loss = True
        if not internals.is_dynamo_compiling() and (record := record_of(module)) is not None:
            record.kept(Calls).has_loss = True
        known = self.knows(function)
        loss = self.fused(function, *args, **kwargs) if known else None
        if loss is None:
            cause = "its loss got tensors or options that the kernels do not take"
            ran_unfused(module, cause if known else CHANGED, warns=True)
            return function(*map(whole, args), **{name: whole(v) for name, v in kwargs.items()})
        if has_head and not given and is_told_to_drop(module):
            ran_unfused(module, "a step after its head needs the whole logits", warns=True)
        ran_fused(module)
        return loss

    def knows(self, function: Any) -> bool:
        raise NotImplementedError

    def fused(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class LossFunction(Site):
    """For `self.loss_function(...)`."""

    def __init__(self, function: FunctionType, shifts: bool) -> None:
        """Raises Mismatch unless the function computes that loss, and does nothing else."""
        self._function, self._shifts, probe = function, shifts, Probe(_OPERATORS)
        if not (_agrees(self, function, probe) and _has_known_options(function, probe)):
            raise Mismatch
        self.facts = probe.facts(None)

    def knows(self, function: Any) -> bool:
        return function is self._function and self.facts.hold(None)

    def fused(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        logits, labels, items = map(given.get, ("logits", "labels", "num_items_in_batch"))
        ignored = given.get("ignore_index", -100)
        if logits is None or logits.shape[-1] != given.get("vocab_size"):
            return None
        if self._shifts and given.get("shift_labels") is not None:
            labels = given["shift_labels"]
        elif self._shifts and labels is not None:
            labels = functional.pad(labels[..., 1:], (0, 1), value=ignored)
        labels = labels.to(logits.device) if isinstance(labels, Tensor) else labels
        loss = _fused(logits, labels, "mean" if items is None else "sum", ignore_index=ignored)
        if loss is None or items is None:
            return loss
        return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def site_for(function: Any) -> LossFunction | None:
    """None for one of transformers' losses that is no cross-entropy over a vocabulary."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if not home.startswith("transformers.loss."):
        raise Mismatch("its loss_function is not one of transformers' own")
    if function.__name__ not in ("ForCausalLMLoss", "ForMaskedLMLoss"):
        return None
    for shifts in (True, False):
        with contextlib.suppress(Mismatch):
            return LossFunction(function, shifts)
    raise Mismatch("its loss_function takes or computes something that we do not know")


def _has_known_options(function: FunctionType, probe: Probe) -> bool:
    """A probe cannot try an option that a later release adds, here or in a helper."""

    def names(code: CodeType) -> tuple[str, ...]:
        return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    own, known = names(function.__code__), {*_PARAMETERS, "source", "target"}
    helpers = all({*names(code)} <= known for code in probe.purity.codes)
    return own == _PARAMETERS[: len(own)] and helpers


def _agrees(site: LossFunction, function: FunctionType, probe: Probe) -> bool:
    logits = samples.rows("logits", (7,), torch.float32, 30.0)
    labels = torch.arange(12).view(samples.TOKENS) % 7
    masked = labels.masked_fill(labels == 2, -100)
    options: list[dict[str, Any]] = [
        {},
        {"num_items_in_batch": 5},
        {"shift_labels": masked.flip(1)},
    ]
    calls = [{"labels": masked, "vocab_size": 7} | more for more in options]
    calls.append({"labels": labels, "vocab_size": 7, "ignore_index": 3})
    return all(
        samples.agree(
            site.fused(function, logits, **given).reshape(1),
            probe.run(function, logits, **given).reshape(1),
        )
        for given in calls
    )


class Criterion(Site):
    """For `F.cross_entropy(...)`, and for a call of a `CrossEntropyLoss`."""

    def knows(self, function: Any) -> bool:
        if function is _CROSS_ENTROPY:
            return True
        stock = type(function) is CrossEntropyLoss and CrossEntropyLoss.forward is _CRITERION
        return stock and "forward" not in function.__dict__ and not has_hooks(function)

    def fused(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        options = {
            "weight": None,
            "ignore_index": -100,
            "reduction": "mean",
            "label_smoothing": 0.0,
        }
        if function is not _CROSS_ENTROPY:
            options = {name: getattr(function, name) for name in options}
        if len(args) != 2 or len(options | kwargs) != len(options):
            return None
        (logits, labels), options = args, options | kwargs
        if options.pop("weight") is not None or len(logits.shape) != 2 or labels.dim() != 1:
            return None
        loss = _fused(logits, labels, **options)
        return loss if loss is None or internals.is_autocast(loss) else loss.to(logits.dtype)
