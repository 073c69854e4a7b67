"""The layers in plain PyTorch, as functions of a state dict. It shares no code with fusenorm."""

import math

import torch
from torch.nn import functional

ACTIVATIONS = {
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "relu": functional.relu,
    "srelu": lambda x: functional.relu(x) ** 2,
}
GATES = ACTIVATIONS | {"qgelu": lambda x: x * torch.sigmoid(1.702 * x)}
GATED = {
    "geglu": "gelu",
    "swiglu": "silu",
    "reglu": "relu",
    "sreglu": "srelu",
    "qgeglu": "qgelu",
    "clamped_swiglu": "qgelu",
}


def under(weights, prefix):
    return {
        key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)
    }


def norm(x, weights, eps=1e-5, normalization="LayerNorm", zero_centered_gamma=False, **_):
    x = x - x.mean(-1, keepdim=True) if normalization == "LayerNorm" else x
    n = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return n * (weights["weight"] + zero_centered_gamma) + weights.get("bias", 0)


def linear(x, weights, multiply=functional.linear, **_):
    return multiply(x, weights["weight"]) + weights.get("bias", 0)


def layer_norm_linear(x, weights, **options):
    return linear(norm(x, under(weights, "layer_norm_"), **options), weights, **options)


def layer_norm_mlp(x, weights, activation="gelu", **options):
    inner = linear(
        norm(x, under(weights, "layer_norm_"), **options), under(weights, "fc1_"), **options
    )
    if activation in GATED:
        gate, up = inner.chunk(2, -1)
        if activation == "clamped_swiglu":
            gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        inner = GATES[GATED[activation]](gate) * up
    else:
        inner = ACTIVATIONS[activation](inner)
    return linear(inner, under(weights, "fc2_"), **options)


def rotated(x, angles):
    """x is [batch, tokens, heads, size]."""
    half = angles.shape[-1] // 2
    pairs = torch.complex(x[..., :half], x[..., half : 2 * half])
    pairs = pairs * torch.exp(1j * angles[: x.shape[1], 0, :, :half].double())
    return torch.cat([pairs.real, pairs.imag, x[..., 2 * half :]], -1)


def transformer_layer(x, weights, heads, groups, mask=None, angles=None, **options):
    sequence_first = options.get("attn_input_format", "sbhd") == "sbhd"
    x = x.transpose(0, 1) if sequence_first else x
    attention, qkv = (
        under(weights, "self_attention."),
        under(weights, "self_attention.layernorm_qkv."),
    )
    n = norm(x, under(qkv, "layer_norm_"), **options)
    if "weight" in qkv:
        packed = linear(n, qkv).unflatten(-1, (groups, heads // groups + 2, -1))
        q, k, v = packed[..., :-2, :].flatten(2, 3), packed[..., -2, :], packed[..., -1, :]
    else:
        parts = ("query_", heads), ("key_", groups), ("value_", groups)
        q, k, v = (linear(n, under(qkv, name)).unflatten(-1, (count, -1)) for name, count in parts)

    def prepared(x, name):
        kind, before = options.get("qk_norm_type"), options.get("qk_norm_before_rope")
        x = x if angles is None or before else rotated(x, angles)
        if kind == "L2Normalization":
            x = x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        elif kind:
            x = norm(x, under(attention, name), 1e-6, kind)
        return rotated(x, angles) if angles is not None and before else x

    q, k = prepared(q, "q_norm."), prepared(k, "k_norm.")
    k, v = (t.repeat_interleave(heads // groups, 2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
    ahead = torch.arange(x.shape[1]) - torch.arange(x.shape[1])[:, None]
    left, right = (
        math.inf if side == -1 else side for side in options.get("window_size", (-1, -1))
    )
    right = 0 if "causal" in options.get("self_attn_mask_type", "causal") else right
    hidden = (ahead > right) | (ahead < -left) | (False if mask is None else mask)
    context = torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(hidden, -math.inf).softmax(-1), v)
    h = x + linear(context.flatten(2), under(attention, "proj."))
    y = h + layer_norm_mlp(h, under(weights, "layernorm_mlp."), **options)
    return y.transpose(0, 1) if sequence_first else y
