"""Where a batch's sequences lie. Each way of finding that out reads from the device once."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from fusenorm._graphs import sizes
from fusenorm._ops.attention.varlen import Sequences
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._torch import internals


class Layout(NamedTuple):
    """For a graph, copies of the first token round the row up. They are a sequence of their own."""

    shape: torch.Size  # [batch, length]
    sequences: Sequences
    places: Tensor | None = None  # of the row's tokens in the batch, unless the two are the same
    real: int = 0  # how many of them are not spare
    has_holes: bool = False  # whether there is padding between two tokens of a sequence
    starts_late: bool = False  # whether there is any before a sequence
    ends_early: bool = False  # whether there is any at a row's end
    is_weighted: bool = False  # whether the mask has other values than 0 and 1

    def rows(self) -> Tensor:
        """The borders of a packed batch's rows, and of its spare tokens."""
        assert self.places is not None
        starts = [*range(0, self.real + 1, self.shape[1]), len(self.places)]
        borders = torch.tensor(starts, dtype=torch.int32, device="cpu")
        return borders.to(self.places.device, non_blocking=True)

    def is_gathered(self, x: object) -> bool:
        return self.places is not None and getattr(x, "shape", ())[:2] == (1, len(self.places))

    def gather(self, x: Tensor) -> Tensor:
        """From `[batch or 1, length, ...]` to `[1, tokens, ...]`."""
        if self.places is None:
            return x
        rows = x.expand(*self.shape, *x.shape[2:]).flatten(0, 1)
        rows = rows.index_select(0, self.places.to(x.device))
        return internals.reshaped(rows, (1, *rows.shape))

    def scatter(self, x: Tensor) -> Tensor:
        """The reverse, with zeros for the padding."""
        if self.places is None:
            return x
        places, tokens = self.places.to(x.device), x.squeeze(0)
        if self.real < len(places):
            places, tokens = places[: self.real], tokens[: self.real]
        rows = x.new_zeros(self.shape.numel(), *x.shape[2:]).index_copy_(0, places, tokens)
        return internals.reshaped(rows, (*self.shape, *x.shape[2:]))


def of_padded(mask: Tensor, reads: Tensor | None, device: torch.device, most: int) -> Layout | None:
    """None if it can run as it is. `reads` marks the positions whose results somebody needs."""
    real = mask.bool()
    needed = real if reads is None else reads.to(mask.device)
    real, needed, weighted = torch.stack([real, needed, mask != real]).cpu()
    # Several full rows have a fixed length, as a rule. A lone one has another in each call.
    count = real.numel()
    if real.all() and not (len(real) == 1 and count < sizes.tokens(count) <= most):
        return None
    if (needed & ~real).any() or not real.any():
        raise Mismatch("a label or a pooling head needs the result at a padded position")
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    lengths, places = [n for n in real.sum(1).tolist() if n], real.flatten().nonzero().squeeze(1)
    return _layout(mask.shape, lengths, places, device, most)._replace(
        has_holes=bool(runs.max() > 1),
        starts_late=bool((runs > real[:, 0]).any()),
        ends_early=not real[:, -1].all(),
        is_weighted=bool(weighted.any()),
    )


def of_packed(
    positions: Tensor, shape: torch.Size, device: torch.device, most: int
) -> Layout | None:
    """None if each row is one sequence. One starts wherever a position is not the last plus 1."""
    positions = positions.cpu().expand(shape)
    starts = positions.diff(prepend=positions[:, :1]).ne(1).flatten().nonzero().squeeze(1).tolist()
    if len(starts) == shape[0]:
        return None
    lengths = [end - start for start, end in itertools.pairwise([*starts, shape.numel()])]
    return _layout(shape, lengths, torch.arange(shape.numel(), device="cpu"), device, most)


def _layout(
    shape: torch.Size, lengths: list[int], places: Tensor, device: torch.device, most: int
) -> Layout:
    """A row of at most so many tokens is rounded up."""
    real, total, longest = len(places), len(places), max(lengths)
    if real <= most:
        total = sizes.tokens(real)
        if shape == (1, total) and real < total:  # the shape has to tell the row from the batch
            total = sizes.tokens(total + 1)
        lengths = [*lengths, total - real]
        longest = sizes.longest(max(lengths), total)
        lengths += [0] * (sizes.sequences(len(lengths), shape[0]) - len(lengths))
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
    sequences = Sequences(starts.to(device, non_blocking=True), longest)
    if real == total == shape.numel():
        return Layout(shape, sequences)
    places = torch.cat([places, places[:1].expand(total - real)])
    return Layout(shape, sequences, places.to(device, non_blocking=True), real)
