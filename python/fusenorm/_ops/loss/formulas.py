"""What the four losses share: their options, their results, and those in plain PyTorch."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from fusenorm._base import checks
from fusenorm._dispatch.record import Added, Call, Constant, Local, Named, Result, Role
from fusenorm._torch import internals

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup as ProcessGroup
else:  # some builds of PyTorch have none
    ProcessGroup = object

# What a call returns. SUMMARY is LOG_PROBS with the mean and the largest logit.
NONE, SUM, MEAN, LOG_PROBS, SUMMARY = range(5)
_REDUCTIONS = ("none", "sum", "mean")


class LogProbs(NamedTuple):
    """Each is shaped like the labels. The first three are float32 and differentiable."""

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor  # int64: the first NaN, or the first of equals


LogProbs.__module__ = "fusenorm"  # saved files name it
internals.register_namedtuple(LogProbs, serialized_type_name="fusenorm.LogProbs")
torch.serialization.add_safe_globals([LogProbs])

_RETURNED = {
    NONE: ("loss",),
    LOG_PROBS: LogProbs._fields,
    SUMMARY: (*LogProbs._fields, "mean_logit", "max_logit"),
}
OUTPUTS = ("statistics", "count", "loss", *_RETURNED[SUMMARY])
DIFFERENTIABLE = ("loss", "log_prob", "entropy", "logsumexp", "mean_logit")


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LossCall(Call):
    """Its subclasses have `labels`, and either `logits` or what they are made from."""

    if TYPE_CHECKING:  # its place in a schema is the subclass's to say
        labels: Tensor

    kind: int
    ignore_index: int
    logit_scale: float
    softcap: float | None
    temperature: float
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    numbers: Added[Constant[Tensor | None]] = None
    process_group: Local[ProcessGroup | None] = None

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        if "reduction" in arguments:
            checks.one_of("reduction", arguments["reduction"], str, _REDUCTIONS)
            arguments["kind"] = _REDUCTIONS.index(arguments.pop("reduction"))
        return cls(**arguments)

    def classes(self) -> int:
        raise NotImplementedError

    def prepared(self) -> Self:
        """The call to launch, once it is known that its classes are all on this rank."""
        return self

    def reduces(self) -> bool:
        return self.kind in (SUM, MEAN)

    def roles(self) -> dict[str, Role]:
        roles = super().roles()
        return roles | {"dloss": Role.SHARED} if "dloss" in roles and self.reduces() else roles

    def check_options(self, labels: object) -> None:
        first = self.first()
        integers = torch.int64, torch.int32
        checks.tensor(
            "labels", labels, dtypes=integers, shape=first.shape[:-1], device=first.device
        )
        checks.integer("ignore_index", self.ignore_index)
        checks.number("logit_scale", self.logit_scale)
        if self.softcap is not None:
            checks.number("softcap", self.softcap, at_least=1e-30)
        checks.number("temperature", self.temperature, at_least=1e-30)
        checks.number("label_smoothing", self.label_smoothing, at_least=0)
        if self.label_smoothing > 1:
            raise checks.wrong_value("label_smoothing", "at most 1", self.label_smoothing)
        checks.number("z_loss", self.z_loss, at_least=0)
        group = self.process_group
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise checks.wrong_type("process_group", "a ProcessGroup that has this rank", group)
        if group is not None and any(map(internals.is_dtensor, self.tensors().values())):
            raise checks.wrong_value("process_group", "None with a DTensor", "a group")

    def loss_results(self) -> dict[str, Result]:
        tokens = tuple(self.first().shape[:-1])
        results = {"statistics": Result(Role.ROWS, (*tokens, 3), torch.float32, False)}
        if self.kind == MEAN:
            results["count"] = Result(Role.WHOLE, (), torch.float32, False)
        if self.reduces():
            return results | {"loss": Result(Role.WHOLE, (), torch.float32)}
        for name in _RETURNED[self.kind]:
            dtype = torch.int64 if name == "argmax" else torch.float32
            results[name] = Result(Role.ROWS, tokens, dtype, name in DIFFERENTIABLE)
        return results

    def returned(self, outputs: Named) -> Tensor | LogProbs | Named:
        if self.kind == SUMMARY:
            return outputs
        if self.kind == LOG_PROBS:
            return LogProbs(*[outputs[name] for name in LogProbs._fields])
        return outputs["loss"]

    def strays(self, labels: Tensor, classes: int | Tensor) -> Tensor:
        """NaN for each label that is out of range, and 1 for the others. The CPU refuses those."""
        stray = ((labels < 0) | (labels >= classes)) & (labels != self.ignore_index)
        if labels.is_cpu and internals.is_plain(stray) and stray.any():
            expected = f"0 to {int(classes) - 1} or {self.ignore_index}"
            raise checks.wrong_value("labels", expected, int(labels[stray][0]))
        return torch.where(stray, torch.nan, 1.0).float()

    def token_formula(self, logits: Tensor, labels: Tensor) -> Named:
        """Each token's results. The largest class is left out of the sum, as in the kernels."""
        labels = labels.long()
        ignored = labels == self.ignore_index
        z = logits.float() * self.strays(labels, logits.shape[-1])[..., None]
        if self.kind < LOG_PROBS:
            z = z.masked_fill(ignored[..., None], 0)
        z = z * self.logit_scale
        if self.softcap is not None:
            z = self.softcap * torch.tanh(z / self.softcap)
        z = z / self.temperature

        argmax = z.argmax(-1, keepdim=True)
        top = z.gather(-1, argmax)
        dead, overflowed = top == -torch.inf, top[..., 0] == torch.inf
        d = z - top.masked_fill(dead, 0)
        first = argmax.masked_fill(dead, -1)
        is_top = torch.arange(z.shape[-1], device=z.device) == first
        others = d.masked_fill(is_top, -torch.inf).exp()
        # A row with an infinite top has no softmax, and its gradient is NaN. For a row of -inf the
        # sum stays 0, while a gradient that is not 0 overflows here and then meets those zeros.
        factor = torch.ones_like(top).masked_fill(dead, 2.0**127)[..., 0]
        rest = others.sum(-1) * factor * factor * factor.masked_fill(overflowed, torch.nan)
        logsumexp = top.masked_fill(dead, -torch.inf)[..., 0] + rest.log1p()
        weighted = (others * d.masked_fill(is_top | (d == -torch.inf), 0)).sum(-1)
        label = labels.clamp(0, z.shape[-1] - 1)[..., None]
        chosen = d.gather(-1, label).masked_fill(label == first, 0)
        found = {
            "log_prob": (chosen[..., 0] - rest.log1p()).masked_fill(ignored, 0),
            "entropy": rest.log1p() - weighted / (1 + rest),
            "logsumexp": logsumexp.masked_fill(overflowed, torch.inf),
            "argmax": argmax[..., 0],
            "mean_logit": z.mean(-1),
            "max_logit": top[..., 0].detach(),
        }
        return found if self.kind >= LOG_PROBS else {"loss": self.token_losses(found, ignored)}

    def token_losses(self, found: Named, ignored: Tensor) -> Tensor:
        loss = (self.label_smoothing - 1) * found["log_prob"]
        if self.label_smoothing != 0:  # a masked class makes the mean -inf
            loss = loss + self.label_smoothing * (found["logsumexp"] - found["mean_logit"])
        if self.z_loss != 0:
            loss = loss + self.z_loss * found["logsumexp"].square()
        undefined = torch.where(found["logsumexp"].float().isinf(), torch.nan, -0.0).to(loss.dtype)
        return (loss + undefined).masked_fill(ignored, 0)

    def count_of(self, labels: Tensor) -> Tensor:
        return (labels.long() != self.ignore_index).sum().float()

    def reduced(self, found: Named, labels: Tensor) -> Named:
        if not self.reduces():
            return found
        total = found["loss"].sum()
        return {"loss": total / self.count_of(labels) if self.kind == MEAN else total}
