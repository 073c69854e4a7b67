"""`fusenorm bench --layer`: a Llama-3-8B layer, forward and backward."""

import torch
from torch import Tensor
from torch.nn import Linear, Module, RMSNorm, functional

import fusenorm
from fusenorm._bench import steps
from fusenorm._bench.steps import Results, Training

_HEAD = 128


class _PlainLayer(Module):
    def __init__(self, width: int, inner: int, key_width: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = RMSNorm(width, 1e-5), RMSNorm(width, 1e-5)
        self.q, self.k, self.v, self.o = (
            Linear(width, size, False) for size in (width, key_width, key_width, width)
        )
        self.gate, self.up = Linear(width, inner, False), Linear(width, inner, False)
        self.down = Linear(inner, width, False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        n = self.first_norm(x)
        q, k, v = (
            f(n).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        q, k = (
            t * cos + torch.cat([-t[..., _HEAD // 2 :], t[..., : _HEAD // 2]], -1) * sin
            for t in (q, k)
        )
        context = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        h: Tensor = x + self.o(context.transpose(1, 2).flatten(2))
        n = self.second_norm(h)
        result: Tensor = h + self.down(functional.silu(self.gate(n)) * self.up(n))
        return result

    def fused(self) -> fusenorm.nn.TransformerLayer:
        """Our layer, with the same weights."""
        width, inner = self.gate.in_features, self.gate.out_features
        layer = fusenorm.nn.TransformerLayer(
            *(width, inner, width // _HEAD, self.k.out_features // _HEAD),
            hidden_dropout=0.0,
            attention_dropout=0.0,
            attn_input_format="bshd",
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
            dtype=self.q.weight.dtype,
        )
        first = self.first_norm, self.q, self.k, self.v, self.o, self.second_norm
        weights = [module.weight for module in first]
        weights += [torch.cat([self.gate.weight, self.up.weight]), self.down.weight]
        layer.load_state_dict(dict(zip(layer.state_dict(), weights, strict=True)))
        return layer


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    gpu = device.type == "cuda"
    width, inner, key_width, batch, tokens = (
        (4096, 14336, 1024, 4, 2048) if gpu else (512, 1792, 128, 1, 128)
    )
    with device:
        plain = _PlainLayer(width, inner, key_width).to(dtype)
        layer = plain.fused()
        x, dy = (torch.randn(batch, tokens, width, dtype=dtype) for _ in range(2))
        angles = (torch.arange(tokens)[:, None] * 5e5 ** -torch.arange(0, 1, 2 / _HEAD)).repeat(
            1, 2
        )
    x.requires_grad_()
    mlp = layer.layernorm_mlp

    def ours(x: Tensor) -> Tensor:
        return layer(x, rotary_pos_emb=angles[:, None, None])  # type: ignore[no-any-return]

    layers = {"layer, eager": Training(plain, lambda x: plain(x, angles), x, dy)}
    if "compile" in peers:
        compiled = torch.compile(plain, fullgraph=True, dynamic=False)
        layers["layer, compile"] = Training(plain, lambda x: compiled(x, angles), x, dy)
    layers["layer, fusenorm"] = Training(layer, ours, x, dy)
    layers["layer, fusenorm in FP8"] = Training(layer, fusenorm.fp8_autocast()(ours), x, dy)
    mlps = {
        "LayerNormMLP": Training(mlp, mlp, x, dy),
        "LayerNormMLP in FP8": Training(mlp, fusenorm.fp8_autocast()(mlp.forward), x, dy),
    }
    steps.check({name: step for name, step in layers.items() if "FP8" not in name}, 0.02)
    steps.check(layers, 0.1)
    steps.check(mlps, 0.1)
    both = {**layers, **mlps}
    times = steps.milliseconds(both, device, 8 if gpu else 1)
    title = f"A layer {width} wide with an FFN of {inner}, on {batch} x {tokens} tokens"
    return title, {
        name: {"step, ms": times[name], "kept for backward, GiB": step.kept_gib()}
        for name, step in both.items()
    }
