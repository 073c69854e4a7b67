"""Cross-entropy and log-probabilities, of logits or of the linear layer that would make them."""

from typing import TYPE_CHECKING, Literal

from torch import Tensor

from fusenorm._dispatch.op import operation
from fusenorm._ops.loss.formulas import LOG_PROBS, LogProbs
from fusenorm._ops.loss.kernels import Loss
from fusenorm._ops.loss.linear_loss import LinearLoss

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@operation(Loss)
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    process_group: "ProcessGroup | None" = None,
    backend: str | None = None,
) -> Tensor:
    """Return the cross-entropy in float32, from one read of the logits.

    Args:
        logits: `[..., classes]`.
        labels: int64 or int32 `[...]`, not shifted. One that is out of range raises ValueError on
            the CPU. On a GPU it makes that token's results and gradient NaN.
        reduction: The mean is over the labels that are not ignored.
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
        z_loss: Add this times the squared logsumexp to each token's loss.
        ignore_index: A label that adds no loss.
        logit_scale: Multiply the logits by this,
        softcap: then take `softcap * tanh(z / softcap)`,
        temperature: and then divide by this.
        process_group: The classes are this rank's slice of the vocabulary, in rank order. Every
            rank gives the same labels, and gets the same result.
        backend: Use this back end, or raise ValueError if it cannot take the call.
    """


@operation(Loss, kind=LOG_PROBS)
def log_probs(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    process_group: "ProcessGroup | None" = None,
    backend: str | None = None,
) -> LogProbs:
    """Return each label's log-probability, with its row's entropy, logsumexp and argmax.

    The arguments are those of `cross_entropy`. An ignored label's log-probability is 0.
    """


@operation(LinearLoss)
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    process_group: "ProcessGroup | None" = None,
    backend: str | None = None,
) -> Tensor:
    """Return `cross_entropy(F.linear(x, weight, bias), labels)`, without the whole logits.

    Args:
        x: `[..., width]`. With a `process_group`, the same on every rank.
        weight: `[classes, width]`. It and the bias have x's dtype, unless autocast is on.
    """


@operation(LinearLoss, kind=LOG_PROBS)
def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    process_group: "ProcessGroup | None" = None,
    backend: str | None = None,
) -> LogProbs:
    """Return `log_probs(F.linear(x, weight, bias), labels)`, without the whole logits."""
