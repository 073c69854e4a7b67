"""The attention half of `TransformerLayer`."""

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention

from fusenorm._base import checks
from fusenorm._ops.rope.functions import rope
from fusenorm.nn._base import Returned
from fusenorm.nn._linear import LayerNormLinear, Linear

Rotary = Tensor | tuple[Tensor, Tensor] | None
Window = tuple[int, int] | None

MASK_TYPES = (
    "causal",
    "no_mask",
    "padding",
    "padding_causal",
    "arbitrary",
    "causal_bottom_right",
    "padding_causal_bottom_right",
)


def check_masking(mask_type: str, window: Window) -> None:
    checks.one_of("self_attn_mask_type", mask_type, str, MASK_TYPES)
    if window is not None and not (
        isinstance(window, (tuple, list))
        and len(window) == 2
        and all(isinstance(side, int) and side >= -1 for side in window)
    ):
        raise checks.wrong_value("window_size", "(left, right), each a count or -1", window)


def _visible(q: Tensor, hidden: Tensor | None, mask_type: str, window: Window) -> Tensor | None:
    """Which keys each query sees; None if the mask type alone says, as flash attention needs."""
    batch, heads, tokens, _ = q.shape
    causal = "causal" in mask_type
    left, right = window or (-1, -1)
    right = 0 if causal else right
    if hidden is None:
        if "padding" in mask_type or mask_type == "arbitrary":
            raise checks.wrong_value("attention_mask", f"one for mask type {mask_type!r}", None)
        if left == -1 and (causal or right == -1):
            return None
    visible = torch.ones((tokens, tokens), dtype=torch.bool, device=q.device)
    visible = visible if right == -1 else visible.tril(right)
    visible = visible if left == -1 else visible.triu(-left)
    if hidden is None:
        return visible
    checks.tensor("attention_mask", hidden, dtypes=(torch.bool,), device=q.device)
    full = batch, heads, tokens, tokens
    if hidden.dim() != 4 or any(
        size not in (1, most) for size, most in zip(hidden.shape, full, strict=False)
    ):
        expected = f"4 dimensions that broadcast to {list(full)}"
        raise checks.wrong_value("attention_mask", expected, list(hidden.shape))
    return visible & ~hidden


def attend(
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    mask_type: str,
    window: Window,
    sequence_dim: int,
    dropout: float,
    scale: float | None = None,
) -> Tensor:
    """Attention over `[..., heads, head_dim]`, with the heads joined afterwards."""
    q, k, v = [tensor.movedim(sequence_dim, 2) for tensor in qkv]
    visible = _visible(q, mask, mask_type, window)
    context = scaled_dot_product_attention(
        *(q, k, v),
        attn_mask=visible,
        dropout_p=dropout,
        is_causal=visible is None and "causal" in mask_type,
        scale=scale,
        enable_gqa=k.shape[1] != q.shape[1],
    )
    return context.movedim(2, sequence_dim).flatten(2)


def _tables(angles: Tensor, x: Tensor, sequence_dim: int) -> tuple[Tensor, Tensor]:
    """The cosines and sines for the tokens of x."""
    tokens = x.shape[sequence_dim]
    checks.tensor("rotary_pos_emb", angles, device=x.device)
    width = angles.shape[-1]
    if angles.shape[1:-1] != (1, 1) or angles.shape[0] < tokens or width > x.shape[-1] or width % 2:
        expected = f"shape [at least {tokens}, 1, 1, an even width of at most {x.shape[-1]}]"
        raise checks.wrong_value("rotary_pos_emb", expected, list(angles.shape))
    checks.no_gradient("rotary_pos_emb", {"it": angles}, "detach it")
    angles = angles[:tokens, 0].transpose(0, sequence_dim).float()
    return angles.cos(), angles.sin()


class SelfAttention(Module):
    """Its sizes and options come checked, from `TransformerLayer`."""

    q_norm: Module | None
    k_norm: Module | None

    def __init__(
        self,
        layernorm_qkv: LayerNormLinear,
        proj: Linear,
        qk_norms: tuple[Module, Module] | None,
        *,
        heads: int,
        groups: int,
        interleaved: bool,
        norm_before_rope: bool,
        sequence_dim: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.layernorm_qkv = layernorm_qkv
        self.q_norm, self.k_norm = qk_norms or (None, None)
        self.proj = proj
        self.heads, self.groups, self.interleaved = heads, groups, interleaved
        self.norm_before_rope, self.sequence_dim = norm_before_rope, sequence_dim
        self.dropout = dropout

    def forward(
        self, x: Tensor, mask: Tensor | None, rotary: Rotary, mask_type: str, window: Window
    ) -> Returned:
        return self._attended(self.layernorm_qkv(x), mask, rotary, mask_type, window)

    def _attended(
        self, qkv: Tensor, mask: Tensor | None, rotary: Rotary, mask_type: str, window: Window
    ) -> Returned:
        q, k, v = self._split(qkv)
        q, k = self._normalised(q, k) if rotary is None else self._rotated(q, k, rotary)
        dropout = self.dropout if self.training else 0.0
        context = attend((q, k, v), mask, mask_type, window, self.sequence_dim, dropout)
        y: Returned = self.proj(context)
        return y

    def _split(self, qkv: Tensor) -> list[Tensor]:
        """Each as `[..., heads, head_dim]`."""
        size = self.proj.in_features // self.heads
        if not self.interleaved:
            heads = qkv.view(*qkv.shape[:2], self.heads + 2 * self.groups, size)
            return list(heads.split([self.heads, self.groups, self.groups], 2))
        # Each group's query heads are followed by its key and its value.
        sharing = self.heads // self.groups
        groups = qkv.view(*qkv.shape[:2], self.groups, sharing + 2, size)
        return [part.flatten(2, 3) for part in groups.split([sharing, 1, 1], 3)]

    def _rotated(
        self, q: Tensor, k: Tensor, rotary: Tensor | tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        if self.norm_before_rope:
            q, k = self._normalised(q, k)
        for_q, for_k = rotary if isinstance(rotary, tuple) else (rotary, rotary)
        if for_q is for_k:
            q, k = rope(q, k, *_tables(for_q, q, self.sequence_dim))
        else:
            q, _ = rope(q, q[:, :, :0], *_tables(for_q, q, self.sequence_dim))
            k, _ = rope(k, k[:, :, :0], *_tables(for_k, k, self.sequence_dim))
        return (q, k) if self.norm_before_rope else self._normalised(q, k)

    def _normalised(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.q_norm is None or self.k_norm is None:
            return q, k
        return self.q_norm(q), self.k_norm(k)
