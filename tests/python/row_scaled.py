"""FP8 training with row scales in plain PyTorch. It shares no code with the package."""

import copy
import types

import torch
from torch.nn.functional import pad


def by_rows(x):
    """The codes, and for each row the scale that takes its largest value to 448."""
    largest = x.float().abs().amax(1, keepdim=True).clamp(min=1e-30)
    top = torch.full_like(largest, 448)
    return (x.float() * (top / largest)).to(torch.float8_e4m3fn), largest / top


def by_columns(x):
    """Of `x.T`, with for each of its rows the least power of two that takes it to at most 448."""
    x = x.T
    largest = x.double().abs().amax(1, keepdim=True).clamp(min=1e-30)
    mantissa, exponent = torch.frexp(largest)  # 448 is 0.875 * 2^9
    scale = 2.0 ** (exponent - 9 + (mantissa > 0.875).int()).double()
    return (x.double() / scale).float().to(torch.float8_e4m3fn), scale.float()


def padded(x):
    return pad(x, (0, 0, 0, -len(x) % 16))


def product(a, b):
    """`a @ b.T`, of two casts."""
    a, b = (codes.double() * scale for codes, scale in (a, b))
    return a @ b.T


class RowScaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return product(by_rows(x), by_rows(weight)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dx = product(by_rows(dy), by_columns(weight))
        return dx.to(x.dtype), product(by_columns(dy), by_columns(x)).to(weight.dtype)


def _forward(layer, x):
    y = RowScaled.apply(x.reshape(-1, x.shape[-1]), layer.weight).view(*x.shape[:-1], -1)
    return y.clone() if layer.bias is None else y + layer.bias


def follow_the_recipe(layer):
    layer.forward = types.MethodType(_forward, layer)


def with_row_scales(model, names):
    """A copy in which those linear layers follow the recipe."""
    model = copy.deepcopy(model)
    for layer in map(model.get_submodule, names):
        follow_the_recipe(layer)
    return model
