"""Our norms in plain PyTorch, in each of the ways that model code spells them.

The kernels sum in their own order, so a module is identified by having the bits of one of these.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_SCALINGS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    lambda v, variance: v * variance.rsqrt(),
    lambda v, variance: v * variance.pow(-0.5),
    lambda v, variance: v / variance.sqrt(),
)


class Formula(NamedTuple):
    centred: bool
    eps: float
    weight_offset: float
    round_before_weight: bool

    def spellings(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Iterator[Tensor]:
        """The result before its last rounding; from ATen's own kernel, also after it."""
        v = x.float()
        factor = None if weight is None else weight.float() + self.weight_offset
        term = None if bias is None else bias.float()
        centred = v - v.mean(-1, keepdim=True) if self.centred else v
        variance = centred.pow(2).mean(-1, keepdim=True) + self.eps
        for n in (
            *(scaling(centred, variance) for scaling in _SCALINGS),
            self._aten(v, None, None),
        ):
            y = n.to(x.dtype).float() if self.round_before_weight else n
            y = y if factor is None else y * factor
            yield y if term is None else y + term
        if not self.round_before_weight:
            yield self._aten(v, factor, term)
            dtypes = (x.dtype, torch.float32) if self.centred else (x.dtype,)
            if not self.weight_offset and (weight is None or weight.dtype in dtypes):
                yield self._aten(x, weight, bias)

    def _aten(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.centred:
            return functional.layer_norm(x, x.shape[-1:], weight, bias, self.eps)
        return functional.rms_norm(x, x.shape[-1:], weight, self.eps)

    def explains(self, y: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
        return any(torch.equal(ours.to(y.dtype), y) for ours in self.spellings(x, weight, bias))

    def explains_in_steps(self, y: Tensor, x: Tensor, weight: Tensor | None, bias: object) -> bool:
        """T5 rounds to the weight's dtype, whatever x's is, and multiplies there."""
        if weight is None or bias is not None or self.weight_offset or y.dtype != weight.dtype:
            return False
        return any(torch.equal(weight * n.to(y.dtype), y) for n in self.spellings(x, None, None))

    def __str__(self) -> str:
        text = f"{'layer_norm' if self.centred else 'rms_norm'}, eps={self.eps:g}"
        text += ", weight_offset=1" if self.weight_offset else ""
        return text + (", round_before_weight" if self.round_before_weight else "")
