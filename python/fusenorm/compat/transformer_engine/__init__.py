"""The modules of `transformer_engine.pytorch`: import this in its place.

They are those of `fusenorm.nn` with Transformer Engine's defaults: the GPU where there is one, and
an eps of 1e-5. An argument that we do not support raises, unless its value turns it off.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fusenorm import nn
from fusenorm._base import checks
from fusenorm._torch import internals
from fusenorm.compat.transformer_engine import common, jit
from fusenorm.compat.transformer_engine._arguments import (
    norm_arguments,
    supported,
    translated,
    used_mask,
)
from fusenorm.compat.transformer_engine._attention import DotProductAttention, MultiheadAttention
from fusenorm.compat.transformer_engine._training import (
    autocast,
    checkpoint,
    fp8_autocast,
    is_fp8_available,
)
from fusenorm.nn._attention import Rotary, Window
from fusenorm.nn._base import LoadsTransformerEngine

__all__ = [
    "DotProductAttention",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "attention",
    "autocast",
    "checkpoint",
    "common",
    "fp8_autocast",
    "is_fp8_available",
    "jit",
    "pytorch",
]

# This module stands for `transformer_engine`, its `pytorch`, and that one's `attention`.
pytorch = attention = sys.modules[__name__]
for _path in ("attention", "pytorch", "pytorch.attention"):
    sys.modules[f"{__name__}.{_path}"] = pytorch
sys.modules[f"{__name__}.pytorch.jit"] = jit

# Pickles name the public place.
DotProductAttention.__module__ = MultiheadAttention.__module__ = __name__


class _InAutocastDtype(LoadsTransformerEngine):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """Under autocast the norm has autocast's dtype; a residual stream keeps its own."""
        autocasts = isinstance(x, Tensor) and internals.is_autocast(x)
        dtype = torch.get_autocast_dtype(x.device.type) if autocasts else None
        result = super().forward(x, residual)
        if dtype is None:
            return result
        return result.to(dtype) if residual is None else (result[0].to(dtype), result[1])


class LayerNorm(_InAutocastDtype, nn.LayerNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        **options: object,
    ) -> None:
        super().__init__(eps=eps, **norm_arguments(nn.LayerNorm, normalized_shape, options))


class RMSNorm(_InAutocastDtype, nn.RMSNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        **options: object,
    ) -> None:
        super().__init__(eps=eps, **norm_arguments(nn.RMSNorm, normalized_shape, options))


class Linear(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        **options: object,
    ) -> None:
        options["sequence_parallel"] = sequence_parallel
        super().__init__(in_features, out_features, **translated(nn.Linear, options))


class LayerNormLinear(nn.LayerNormLinear):
    def __init__(
        self, in_features: int, out_features: int, eps: float = 1e-5, **options: object
    ) -> None:
        super().__init__(in_features, out_features, eps, **translated(nn.LayerNormLinear, options))


class LayerNormMLP(nn.LayerNormMLP):
    def __init__(
        self, hidden_size: int, ffn_hidden_size: int, eps: float = 1e-5, **options: object
    ) -> None:
        super().__init__(hidden_size, ffn_hidden_size, eps, **translated(nn.LayerNormMLP, options))


class TransformerLayer(nn.TransformerLayer):
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        **options: object,
    ) -> None:
        sizes = hidden_size, ffn_hidden_size, num_attention_heads, num_gqa_groups
        super().__init__(*sizes, **translated(nn.TransformerLayer, options))

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        *,
        rotary_pos_emb: Rotary = None,
        **options: object,
    ) -> Tensor:
        supported(options, ())
        if not isinstance(self_attn_mask_type, (str, type(None))):
            expected = "a str or None (angles go by the keyword rotary_pos_emb=)"
            raise checks.wrong_type("self_attn_mask_type", expected, self_attn_mask_type)
        checks.tensor("input", hidden_states)
        mask_type = self_attn_mask_type or self.self_attn_mask_type
        return super().forward(
            hidden_states,
            used_mask(attention_mask, mask_type, hidden_states),
            rotary_pos_emb,
            self_attn_mask_type=mask_type,
            window_size=window_size,
        )


def _frequencies(width: int, base: float, device: torch.device | str | None) -> Tensor:
    return base ** (-torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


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
    _settings: tuple[int, float] | None = None  # a pickle may be older than they are

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        **options: object,
    ) -> None:
        super().__init__()
        supported(options, ())
        checks.size("dim", dim)
        checks.number("rotary_percent", rotary_percent, at_least=0)
        checks.number("rotary_base", rotary_base, at_least=1)
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self._settings = int(dim * min(rotary_percent, 1)), rotary_base
        device = "cuda" if torch.cuda.is_available() else None
        self.register_buffer("inv_freq", _frequencies(*self._settings, device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The frequencies follow the device alone. In 16 bits, far angles are radians off."""
        before = self.inv_freq
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        device = self.inv_freq.device
        if not before.is_meta:
            self.inv_freq = before.to(device, torch.float32)
        elif self._settings is not None:
            self.inv_freq = _frequencies(*self._settings, device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if (stored := state_dict.get(key := f"{prefix}inv_freq")) is not None:
            state_dict[key] = self._unrounded(stored)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _unrounded(self, frequencies: Tensor) -> Tensor:
        """Ours if they were rounded, as in a 16-bit checkpoint or by FSDP's mixed precision."""
        if (
            self._settings is None
            or frequencies.element_size() > 2
            or frequencies.shape != self.inv_freq.shape
        ):
            return frequencies.float()
        exact = _frequencies(*self._settings, frequencies.device)
        return torch.where((exact.to(frequencies.dtype) == frequencies).all(), exact, frequencies)

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """The angles of positions from `offset` on, as float32 `[max_seq_len, 1, 1, width]`."""
        positions = torch.arange(offset, offset + max_seq_len, device=self.inv_freq.device).float()
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained is not None:
            positions = positions / max(factor, max_seq_len / trained)
        return (positions[:, None] * self._unrounded(self.inv_freq)).repeat(1, 2)[:, None, None]
