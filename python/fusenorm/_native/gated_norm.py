"""RMSNorm with a SiLU gate, in float32."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from fusenorm._native import norm
from fusenorm._native.rounding import rounded


def slice_count(width: int, group: int | None) -> int:
    return width // group if group else 1


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    gate_first: bool,
    group: int | None,
    round_before_weight: bool,
) -> Tensor:
    factor = silu(gate.float())
    v = x.float() * factor if gate_first else x.float()
    sliced = v.reshape(*v.shape[:-1], slice_count(v.shape[-1], group), group) if group else v
    n = norm.normalise(sliced, norm.RMS, eps)[0].reshape(v.shape)
    y = norm.affine(n, weight, None, 0.0, 1.0, x.dtype if round_before_weight else torch.float32)
    return y if gate_first else rounded(y, x.dtype) * factor
