"""The modules of `transformer_engine.pytorch`: import this in its place.

They are those of `fusenorm.nn` with Transformer Engine's defaults: the GPU where there is one, and
an eps of 1e-5. An argument that we do not support raises, unless its value turns it off.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

import fusenorm
from fusenorm import nn
from fusenorm._base import checks
from fusenorm.compat.transformer_engine import jit
from fusenorm.compat.transformer_engine._arguments import norm_arguments, supported, translated
from fusenorm.nn._base import LoadsTransformerEngine

__all__ = [
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "fp8_autocast",
    "jit",
]


def fp8_autocast(enabled: bool = True, **options: Any) -> AbstractContextManager[None]:
    """`fusenorm.fp8_autocast`. The recipe is always block scaling."""
    return fusenorm.fp8_autocast(enabled, **supported(options, ()))


class LayerNorm(LoadsTransformerEngine, nn.LayerNorm):
    def __init__(
        self, normalized_shape: int | Sequence[int] | None = None, eps: float = 1e-5, **options: Any
    ) -> None:
        super().__init__(eps=eps, **norm_arguments(nn.LayerNorm, normalized_shape, options))


class RMSNorm(LoadsTransformerEngine, nn.RMSNorm):
    def __init__(
        self, normalized_shape: int | Sequence[int] | None = None, eps: float = 1e-5, **options: Any
    ) -> None:
        super().__init__(eps=eps, **norm_arguments(nn.RMSNorm, normalized_shape, options))


class Linear(nn.Linear):
    def __init__(
        self, in_features: int, out_features: int, sequence_parallel: bool = False, **options: Any
    ) -> None:
        options["sequence_parallel"] = sequence_parallel
        super().__init__(in_features, out_features, **translated(nn.Linear, options))


class LayerNormLinear(nn.LayerNormLinear):
    def __init__(
        self, in_features: int, out_features: int, eps: float = 1e-5, **options: Any
    ) -> None:
        super().__init__(in_features, out_features, eps, **translated(nn.LayerNormLinear, options))


class LayerNormMLP(nn.LayerNormMLP):
    def __init__(
        self, hidden_size: int, ffn_hidden_size: int, eps: float = 1e-5, **options: Any
    ) -> None:
        super().__init__(hidden_size, ffn_hidden_size, eps, **translated(nn.LayerNormMLP, options))


class TransformerLayer(nn.TransformerLayer):
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        **options: Any,
    ) -> None:
        sizes = hidden_size, ffn_hidden_size, num_attention_heads, num_gqa_groups
        super().__init__(*sizes, **translated(nn.TransformerLayer, options))


class RotaryPositionEmbedding(torch.nn.Module):
    """Makes the `rotary_pos_emb` of a `TransformerLayer`.

    Args:
        dim: A head's width.
        rotary_percent: The share of it that is rotated.
        seq_len_interpolation_factor: Divides the positions; and for a sequence longer than this
            times `pretrained_max_position_embeddings`, they are squeezed into that many.
        pretrained_max_position_embeddings: Interpolation needs both.
        rotary_base: The longest wavelength, over 2 pi.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        **options: Any,
    ) -> None:
        super().__init__()
        supported(options, ())
        checks.size("dim", dim)
        checks.number("rotary_percent", rotary_percent, at_least=0)
        checks.number("rotary_base", rotary_base, at_least=1)
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        width = int(dim * min(rotary_percent, 1))
        device = "cuda" if torch.cuda.is_available() else None
        steps = torch.arange(0, width, 2, dtype=torch.float32, device=device)
        self.register_buffer("inv_freq", rotary_base ** (-steps / width))

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """The angles of positions from `offset` on, as float32 `[max_seq_len, 1, 1, width]`."""
        positions = torch.arange(offset, offset + max_seq_len, device=self.inv_freq.device).float()
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained is not None:
            positions = positions / max(factor, max_seq_len / trained)
        return (positions[:, None] * self.inv_freq.float()).repeat(1, 2)[:, None, None]
