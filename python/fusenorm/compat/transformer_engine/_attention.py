"""`DotProductAttention` and `MultiheadAttention`, for self-attention."""

from typing import Any

import torch
from torch import Tensor

from fusenorm import nn
from fusenorm._base import checks
from fusenorm.compat.transformer_engine._arguments import supported, translated, used_mask
from fusenorm.nn import _transformer
from fusenorm.nn._attention import Rotary, SelfAttention, Window, attend, check_masking
from fusenorm.nn._base import Initializer, LoadsTransformerEngine, Placement


def _sequence_dim(qkv_format: str) -> int:
    checks.one_of("qkv_format", qkv_format, str, ("sbhd", "bshd"))
    return qkv_format.index("s")


class DotProductAttention(LoadsTransformerEngine):
    """Attention over q, k and v of `[..., heads, kv_channels]`. The result has its heads joined."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int,
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        *,
        softmax_scale: float | None = None,
        **options: object,
    ) -> None:
        super().__init__()
        supported(options, ())
        _sequence_dim(qkv_format)
        check_masking(attn_mask_type, window_size)
        _transformer.check_probability("attention_dropout", attention_dropout)
        self.heads = num_attention_heads
        self.groups, self.size = _transformer.head_sizes(1, self.heads, num_gqa_groups, kv_channels)
        self.attention_dropout, self.softmax_scale = attention_dropout, softmax_scale
        self.qkv_format, self.attn_mask_type = qkv_format, attn_mask_type
        self.window_size = window_size

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Tensor | None = None,
        qkv_format: str | None = None,
        *,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        **options: object,
    ) -> Tensor:
        supported(options, ())
        checks.tensor("query_layer", query_layer)
        tokens = query_layer.shape[:2]
        checks.tensor("query_layer", query_layer, shape=(*tokens, self.heads, self.size))
        checks.tensor("key_layer", key_layer, shape=(*tokens, self.groups, self.size))
        checks.tensor("value_layer", value_layer, shape=key_layer.shape)
        masking = attn_mask_type or self.attn_mask_type, window_size or self.window_size
        check_masking(*masking)
        return attend(
            (query_layer, key_layer, value_layer),
            used_mask(attention_mask, masking[0], query_layer),
            *masking,
            _sequence_dim(qkv_format or self.qkv_format),
            self.attention_dropout if self.training else 0.0,
            self.softmax_scale,
        )


class MultiheadAttention(LoadsTransformerEngine, SelfAttention):
    """The attention half of `TransformerLayer`. It starts with a norm if `input_layernorm`."""

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        *,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        num_gqa_groups: int | None = None,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        input_layernorm: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        bias: bool = True,
        normalization: str = "LayerNorm",
        qkv_format: str = "sbhd",
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        **options: object,
    ) -> None:
        heads = num_attention_heads
        groups, size = _transformer.head_sizes(hidden_size, heads, num_gqa_groups, kv_channels)
        check_masking(attn_mask_type, window_size)
        _transformer.check_probability("attention_dropout", attention_dropout)
        placement = Placement(device=translated(("device",), options)["device"], dtype=params_dtype)
        parts = {"query": heads * size, "key": groups * size, "value": groups * size}
        first = {"parameters_split": None if fuse_qkv_params else parts, "init_method": init_method}
        last: dict[str, Any] = {"return_bias": return_bias, "init_method": output_layer_init_method}
        norm = {"normalization": normalization, "zero_centered_gamma": zero_centered_gamma}
        kind: Any = nn.LayerNormLinear if input_layernorm else nn.Linear
        shared: dict[str, Any] = {**placement, "bias": bias}
        own = shared | first | (norm | {"eps": layernorm_epsilon} if input_layernorm else {})
        super().__init__(
            kind(hidden_size, sum(parts.values()), **own),
            nn.Linear(heads * size, hidden_size, **shared | last),
            _transformer.qk_norms(qk_norm_type, size, qk_norm_eps, placement),
            heads=heads,
            groups=groups,
            interleaved=fuse_qkv_params and qkv_weight_interleaved,
            norm_before_rope=qk_norm_before_rope,
            sequence_dim=_sequence_dim(qkv_format),
            dropout=attention_dropout,
        )
        self.input_layernorm = input_layernorm
        self.attn_mask_type, self.window_size = attn_mask_type, window_size
        if not input_layernorm:
            self.qkv = self.layernorm_qkv
            del self.layernorm_qkv

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        rotary_pos_emb: Rotary = None,
        **options: object,
    ) -> Any:
        supported(options, ())
        masking = attn_mask_type or self.attn_mask_type, window_size or self.window_size
        check_masking(*masking)
        qkv = (self.layernorm_qkv if self.input_layernorm else self.qkv)(hidden_states)
        if qkv.dim() != 3:
            raise checks.wrong_value("hidden_states", "3 dimensions", list(hidden_states.shape))
        mask = used_mask(attention_mask, masking[0], qkv)
        return self._attended(qkv, mask, rotary_pos_emb, *masking)
