"""`fusenorm bench --modulation`, and FLUX for `--model`."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fusenorm
from fusenorm._bench import steps, timing
from fusenorm._bench.functions import Kernel, compare_kernels
from fusenorm._bench.steps import GIB, Results

_SHAPES = {"cuda": (4, 4096, 3072), "cpu": (2, 1024, 3072)}
# double blocks, single blocks, heads, image tokens, text tokens
_FLUX = {"cuda": (4, 8, 24, 4096, 512), "cpu": (1, 2, 2, 256, 32)}


def _modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def _gated(x: Tensor, residual: Tensor, gate: Tensor) -> Tensor:
    return residual + gate * x


def _both(x: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
    total = _gated(x, residual, gate)
    return _modulated(total, scale, shift), total


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    samples, tokens, width = shape = _SHAPES[device.type]
    x, residual = (torch.randn(shape, device=device, dtype=dtype).requires_grad_() for _ in "xr")
    packed = torch.randn(samples, 3, width, device=device, dtype=dtype)
    gate, scale, shift = (part.requires_grad_() for part in packed.chunk(3, 1))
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
    }
    return (
        f"{samples} samples of {tokens} tokens {width} wide, with a modulation for each sample. "
        "The peak is beyond the inputs. The floor is a copy of the bytes"
    ), compare_kernels(kernels, peers)


def flux(device: torch.device, dtype: torch.dtype, peers: list[str]) -> Results:
    """A forward pass without gradients, with FLUX.1's sizes on a GPU."""
    import diffusers

    double, single, heads, image, text = _FLUX[device.type]
    with device:
        sizes = {"num_layers": double, "num_single_layers": single, "num_attention_heads": heads}
        stock = diffusers.FluxTransformer2DModel(**sizes).to(dtype).requires_grad_(False)
        shapes = {"hidden_states": (1, image, 64), "encoder_hidden_states": (1, text, 4096)}
        shapes |= {"pooled_projections": (1, 768), "timestep": (1,)}  # type: ignore[dict-item]
        call = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
        call |= {"img_ids": 64 * torch.rand(image, 3), "txt_ids": torch.zeros(text, 3)}
    names = ["stock", *["compile"] * ("compile" in peers), "fusenorm"]
    models = {n: copy.deepcopy(stock, {id(p): p for p in stock.parameters()}) for n in names}
    if skipped := fusenorm.patch(models["fusenorm"]).skipped:
        raise ValueError(f"patch left modules of FLUX as they were: {skipped}")
    if "compile" in models:
        torch.compiler.reset()
        models["compile"].compile_repeated_blocks(fullgraph=True, dynamic=False)

    def step(model: Any) -> list[Tensor]:
        with torch.no_grad():
            return [model(**call)[0]]

    timed = {name: functools.partial(step, model) for name, model in models.items()}
    checked = steps.agreeing("FLUX", timed, step(stock))
    weights = sum(parameter.nbytes for parameter in stock.parameters())
    return {
        f"FLUX inference: {name.replace('fusenorm', 'fusenorm.patch')}": {
            "step, ms": time,
            "kept, GiB": None,
            "peak, GiB": (timing.peak_bytes(checked[name], device) + weights) / GIB,
            "one token, ms": None,
        }
        for name, time in steps.milliseconds(checked, device, 2).items()
    }
