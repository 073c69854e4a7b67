"""`TransformerLayer`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import dropout

from fusenorm._base import checks
from fusenorm._ops.norm.functions import add
from fusenorm.nn import _base
from fusenorm.nn._attention import Rotary, SelfAttention, Window, check_masking
from fusenorm.nn._base import Initializer, LoadsTransformerEngine
from fusenorm.nn._linear import LayerNormLinear, LayerNormMLP, Linear
from fusenorm.nn._norms import Device, L2Norm, LayerNorm, RMSNorm


class TransformerLayer(LoadsTransformerEngine):
    """Pre-norm: `h = x + drop(proj(attention(qkv(norm(x)))))`, then `h + drop(mlp(norm(h)))`.

    Besides those of `LayerNormMLP`:

    Args:
        num_attention_heads: Query heads.
        num_gqa_groups: Key and value heads, if fewer.
        layernorm_epsilon: Of both norms.
        hidden_dropout: On the attention's and the MLP's outputs.
        attention_dropout: On the attention weights.
        kv_channels: A head's width, if not `hidden_size / num_attention_heads`.
        self_attn_mask_type: "causal", "no_mask", or with an `attention_mask` also "padding",
            "padding_causal" or "arbitrary".
        window_size: A query sees keys this far `(left, right)` of it; -1 is no limit.
        attn_input_format: "sbhd" for `[sequence, batch, hidden]`, or "bshd".
        fuse_qkv_params: One `weight` in place of `query_weight`, `key_weight` and `value_weight`.
        qkv_weight_interleaved: Whether that weight goes group by group (queries, key, value), or
            has all queries, then all keys, then all values.
        qk_norm_type: "RMSNorm", "LayerNorm" or "L2Normalization", over each head of q and k.
        qk_norm_eps: Its eps.
        qk_norm_before_rope: Apply it before the rotation, as Qwen3 does, not after.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        *,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        attn_input_format: str = "sbhd",
        fuse_qkv_params: bool = False,
        qkv_weight_interleaved: bool = True,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        bias: bool = True,
        activation: str = "gelu",
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        heads = num_attention_heads
        groups, size = head_sizes(hidden_size, heads, num_gqa_groups, kv_channels)
        check_masking(self_attn_mask_type, window_size)
        checks.one_of("attn_input_format", attn_input_format, str, ("sbhd", "bshd"))
        check_probability("hidden_dropout", hidden_dropout)
        check_probability("attention_dropout", attention_dropout)
        self.hidden_size, self.hidden_dropout = hidden_size, hidden_dropout
        self.self_attn_mask_type, self.window_size = self_attn_mask_type, window_size

        placement: _base.Placement = {
            "device": device,
            "dtype": _base.chosen_dtype(dtype, params_dtype),
        }
        shared: dict[str, Any] = {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "bias": bias,
            "init_method": init_method,
            **placement,
        }
        parts = {"query": heads * size, "key": groups * size, "value": groups * size}
        split = None if fuse_qkv_params else parts
        self.self_attention = SelfAttention(
            LayerNormLinear(hidden_size, sum(parts.values()), parameters_split=split, **shared),
            Linear(
                heads * size,
                hidden_size,
                bias=bias,
                init_method=output_layer_init_method,
                **placement,
            ),
            qk_norms(qk_norm_type, size, qk_norm_eps, placement),
            heads=heads,
            groups=groups,
            interleaved=fuse_qkv_params and qkv_weight_interleaved,
            norm_before_rope=qk_norm_before_rope,
            sequence_dim=attn_input_format.index("s"),
            dropout=attention_dropout,
        )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            activation=activation,
            output_layer_init_method=output_layer_init_method,
            **shared,
        )

    def reset_parameters(self) -> None:
        """Initialise every parameter again."""
        for module in self.modules():
            reset = getattr(module, "reset_parameters", None)
            if reset is not None and module is not self:
                reset()

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        rotary_pos_emb: Rotary = None,
        *,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        is_first_microbatch: bool | None = None,
    ) -> Tensor:
        """Run the layer.

        Args:
            hidden_states: In the order of `attn_input_format`.
            attention_mask: Boolean, broadcast to `[batch, heads, queries, keys]`. True hides a
                position, on top of what the mask type and the window hide.
            rotary_pos_emb: Angles `[sequence, 1, 1, width]`, or one such for q and one for k.
            self_attn_mask_type: Overrides the layer's.
            window_size: Overrides the layer's.
            is_first_microbatch: A caching hint that changes nothing here.
        """
        x = _base.in_compute_dtype(hidden_states, self.hidden_size, self.layernorm_mlp.fc1_weight)
        if x.dim() != 3:
            raise checks.wrong_value("hidden_states", "3 dimensions", list(x.shape))
        masking = self_attn_mask_type or self.self_attn_mask_type, window_size or self.window_size
        check_masking(*masking)
        attended = self.self_attention(x, attention_mask, rotary_pos_emb, *masking)
        y, h = self.layernorm_mlp(
            dropout(attended, self.hidden_dropout, self.training), _residual=x
        )
        return add(dropout(y, self.hidden_dropout, self.training), h)


def head_sizes(hidden: int, heads: int, groups: int | None, size: int | None) -> tuple[int, int]:
    checks.size("hidden_size", hidden)
    checks.size("num_attention_heads", heads)
    if size is None and hidden % heads:
        expected = f"a divisor of {hidden}, or else kv_channels"
        raise checks.wrong_value("num_attention_heads", expected, heads)
    groups, size = heads if groups is None else groups, hidden // heads if size is None else size
    checks.size("num_gqa_groups", groups)
    checks.size("kv_channels", size)
    if heads % groups:
        raise checks.wrong_value("num_gqa_groups", f"a divisor of {heads}", groups)
    return groups, size


def check_probability(name: str, value: float) -> None:
    checks.number(name, value, at_least=0)
    if value > 1:
        raise checks.wrong_value(name, "at most 1", value)


def qk_norms(
    kind: str | None, size: int, eps: float, placement: _base.Placement
) -> tuple[Module, Module] | None:
    checks.one_of("qk_norm_type", kind, str, (None, "RMSNorm", "LayerNorm", "L2Normalization"))
    if kind is None:
        return None
    if kind == "L2Normalization":
        return L2Norm(eps), L2Norm(eps)
    norm = RMSNorm if kind == "RMSNorm" else LayerNorm
    return norm(size, eps, **placement), norm(size, eps, **placement)
