"""`fusenorm bench --modulation`: the steps of a diffusion transformer's block."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fusenorm
from fusenorm._bench.functions import Kernel, compare_kernels
from fusenorm._bench.steps import Results

_SHAPES = {"cuda": (4, 4096, 3072), "cpu": (2, 1024, 3072)}


def _modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def _gated(x: Tensor, residual: Tensor, gate: Tensor) -> Tensor:
    return residual + gate * x


def _both(x: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
    total = _gated(x, residual, gate)
    return _modulated(total, scale, shift), total


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(q), rotated(k)


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    samples, tokens, width = shape = _SHAPES[device.type]
    x, residual = (torch.randn(shape, device=device, dtype=dtype).requires_grad_() for _ in "xr")
    packed = torch.randn(samples, 3, width, device=device, dtype=dtype)
    gate, scale, shift = (part.requires_grad_() for part in packed.chunk(3, 1))
    head = min(width, 128)
    heads = [t.detach().unflatten(-1, (-1, head)).requires_grad_() for t in (x, residual)]
    cos, sin = torch.randn(2, tokens, head, device=device, dtype=dtype)
    kernels = {
        "layer_norm with scale and shift": Kernel(
            lambda x, scale, shift: fusenorm.layer_norm(x, scale=scale, shift=shift),
            _modulated,
            [x, scale, shift],
            2 * x.nbytes,
            3 * x.nbytes,
        ),
        "gated_add": Kernel(
            fusenorm.gated_add, _gated, [x, residual, gate], 3 * x.nbytes, 3 * x.nbytes
        ),
        "add_layer_norm with all three": Kernel(
            lambda x, r, gate, a, b: fusenorm.add_layer_norm(x, r, gate=gate, scale=a, shift=b),
            _both,
            [x, residual, gate, scale, shift],
            4 * x.nbytes,
            6 * x.nbytes,
        ),
        "rope": Kernel(
            lambda q, k: fusenorm.rope(q, k, cos, sin),
            lambda q, k: _rotated(q, k, cos, sin),
            heads,
            4 * x.nbytes,
            4 * x.nbytes,
        ),
    }
    return (
        f"{samples} samples of {tokens} tokens {width} wide, with a modulation for each sample. "
        "The peak is beyond the inputs. The floor is a copy of the bytes"
    ), compare_kernels(kernels, peers)
