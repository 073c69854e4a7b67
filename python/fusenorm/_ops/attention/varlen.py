"""Attention within each of several sequences, which lie end to end without padding."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from fusenorm._dispatch import steering
from fusenorm._torch import internals


class Sequences(NamedTuple):
    starts: Tensor  # int32 on the device, with the end of the last one. Some may be empty.
    longest: int  # or more


class Reach(NamedTuple):
    """How many tokens a query sees before and after its own. None is all of them."""

    before: int | None
    after: int | None

    def within(self, length: int) -> "Reach":
        """Without the limits that a sequence of that length does not meet."""
        before, after = (None if n is None or n >= length - 1 > 0 < n else n for n in self)
        return Reach(before, after)

    def mask(self, length: int, device: torch.device) -> Tensor:
        sees = torch.ones(length, length, dtype=torch.bool, device=device)
        sees = sees if self.before is None else sees.triu(-self.before)
        return sees if self.after is None else sees.tril(self.after)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    reach: Reach,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """All are `[tokens, heads, width]`. Several heads of q may share one of k and v."""
    if internals.is_autocast(q):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    flash = q.is_cuda and _can_flash(q, k, v, dropout)
    steering.note("varlen_attention", q.device.type if flash or q.is_cpu else "native", q, k, v)
    if not flash:
        return _in_turn(q, k, v, sequences.starts, reach, scale, dropout)
    # With a longest sequence of one token, the kernel would take the call for a decoding step.
    longest, starts = max(2, sequences.longest), sequences.starts.to(q.device)
    before, after = reach.within(longest)
    window = {"window_size_left": before, "window_size_right": after or None}
    missing = q.shape[-1] - v.shape[-1]
    wide = functional.pad(v, (0, missing)) if missing else v
    sizes = starts, starts, longest, longest
    y: Tensor = internals.flash_attention(
        q, k, wide, *sizes, dropout, after == 0, False, scale=scale, **window
    )[0]
    return y[..., : v.shape[-1]] if missing else y


def _can_flash(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> bool:
    if internals.flash_attention is None or v.shape[-1] > q.shape[-1] or q.shape[-1] % 8:
        return False
    queries, keys = q[None].transpose(1, 2), k[None].transpose(1, 2)
    call = cuda.SDPAParams(queries, keys, keys, None, dropout, False, True)
    return v.stride(-1) == 1 and v.dtype == q.dtype and cuda.can_use_flash_attention(call)


def _in_turn(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, reach: Reach, scale: float | None, rate: float
) -> Tensor:
    lengths = [length for length in starts.diff().tolist() if length]
    pieces = zip(*(x.split(lengths) for x in (q, k, v)), strict=True)
    return torch.cat([_one(q, k, v, reach, scale, rate) for q, k, v in pieces])


def _one(
    q: Tensor, k: Tensor, v: Tensor, reach: Reach, scale: float | None, dropout: float
) -> Tensor:
    reach = reach.within(len(q))
    mask = reach.mask(len(q), q.device) if reach.before is not None or reach.after else None
    queries, keys, values = (x.transpose(0, 1)[None] for x in (q, k, v))
    y = functional.scaled_dot_product_attention(
        queries,
        keys,
        values,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None and reach.after == 0,
        scale=scale,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    return y[0].transpose(0, 1)
