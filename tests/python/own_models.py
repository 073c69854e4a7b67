"""A language model as a user writes one, from `torch.nn` alone.

Stored pickles name these classes and hold their attributes, so neither may be renamed.
"""

import torch
from torch import nn
from torch.nn import functional


class RMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def apply_rope(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


class Attention(nn.Module):
    def __init__(self, width, head_dim):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, False) for _ in range(4))
        self.head_dim = head_dim

    def forward(self, x, cos, sin):
        shape = (*x.shape[:-1], -1, self.head_dim)
        q = self.q(x).view(shape).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        q, k = apply_rope(q, k, cos, sin)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, False), nn.Linear(width, inner, False)
        self.down = nn.Linear(inner, width, False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width, head_dim):
        super().__init__()
        self.first, self.attention = RMSNorm(width), Attention(width, head_dim)
        self.second, self.mlp = nn.LayerNorm(width), Mlp(width, 8)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.first(x), cos, sin)
        return x + self.mlp(self.second(x))


class LanguageModel(nn.Module):
    def __init__(self, vocab_size=97, width=16, head_dim=8, layers=2):
        super().__init__()
        self.vocab_size, self.head_dim = vocab_size, head_dim
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width, head_dim) for _ in range(layers))
        self.norm, self.lm_head = RMSNorm(width), nn.Linear(width, vocab_size, False)
        self.lm_head.weight = self.embedding.weight

    def forward(self, input_ids, labels=None):
        x = self.embedding(input_ids)
        rates = 0.3 ** torch.arange(self.head_dim // 2, device=x.device).repeat(2)
        angles = torch.arange(x.shape[1], device=x.device)[None, :, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin)
        logits = self.lm_head(self.norm(x))
        loss = None
        if labels is not None:
            loss = functional.cross_entropy(logits.view(-1, self.vocab_size), labels.view(-1))
        return {"loss": loss, "logits": logits}
