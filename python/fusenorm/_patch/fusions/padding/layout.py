"""Where a batch's sequences lie. Each way of finding that out reads from the device once."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from fusenorm._ops.attention.varlen import Sequences
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._torch import internals


class Layout(NamedTuple):
    shape: torch.Size  # [batch, length]
    sequences: Sequences
    real: Tensor | None = None  # the places of the real tokens, if there are others
    has_holes: bool = False  # whether there is padding between two tokens of a sequence

    def is_gathered(self, x: object) -> bool:
        return self.real is not None and getattr(x, "shape", ())[:2] == (1, len(self.real))

    def gather(self, x: Tensor) -> Tensor:
        """From `[batch or 1, length, ...]` to `[1, tokens, ...]`."""
        if self.real is None:
            return x
        rows = x.expand(*self.shape, *x.shape[2:]).flatten(0, 1)
        return internals.reshaped(rows.index_select(0, self.real.to(x.device)), self._row(x))

    def scatter(self, x: Tensor) -> Tensor:
        """The reverse, with zeros for the padding."""
        if self.real is None:
            return x
        rows = x.new_zeros(self.shape.numel(), *x.shape[2:])
        rows.index_copy_(0, self.real.to(x.device), x.squeeze(0))
        return internals.reshaped(rows, (*self.shape, *x.shape[2:]))

    def _row(self, x: Tensor) -> tuple[int, ...]:
        return 1, sum(self.sequences.lengths), *x.shape[2:]


def of_padded(mask: Tensor, reads: Tensor | None, device: torch.device) -> Layout | None:
    """None if there is no padding. `reads` marks the positions whose results somebody needs."""
    real = mask.bool()
    real, needed = torch.stack([real, real if reads is None else reads.to(mask.device)]).cpu()
    if real.all():
        return None
    if (needed & ~real).any() or not real.any():
        raise Mismatch("a label or a pooling head needs the result at a padded position")
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    sequences = _sequences([length for length in real.sum(1).tolist() if length], device)
    places = real.flatten().nonzero().squeeze(1).to(device, non_blocking=True)
    return Layout(mask.shape, sequences, places, bool(runs.max() > 1))


def of_packed(positions: Tensor, shape: torch.Size, device: torch.device) -> Layout | None:
    """None if each row is one sequence. One starts wherever a position is not the last plus 1."""
    positions = positions.cpu().expand(shape)
    starts = positions.diff(prepend=positions[:, :1]).ne(1).flatten().nonzero().squeeze(1).tolist()
    if len(starts) == shape[0]:
        return None
    lengths = [end - start for start, end in itertools.pairwise([*starts, shape.numel()])]
    return Layout(shape, _sequences(lengths, device))


def _sequences(lengths: list[int], device: torch.device) -> Sequences:
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
    return Sequences(lengths, starts.to(device, non_blocking=True))
