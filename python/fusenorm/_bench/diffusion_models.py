"""The diffusion transformers of `fusenorm bench --model`, with random weights."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusenorm
from fusenorm._bench import steps, timing
from fusenorm._bench.steps import GIB, Results, Training

# double blocks, single blocks, heads, image tokens, text tokens
_FLUX = {"cuda": (4, 8, 24, 4096, 512), "cpu": (1, 2, 2, 256, 32)}
# blocks, heads, the MLP's width, latent frames, their side, text tokens
_WAN = {"cuda": (8, 12, 8960, 8, 64, 512), "cpu": (2, 2, 512, 2, 16, 32)}


def _ways(stock: Any, peers: list[str]) -> dict[str, Any]:
    names = ["stock", *["compile"] * ("compile" in peers), "fusenorm"]
    models = {name: steps.sharing_weights(stock) for name in names}
    if skipped := fusenorm.patch(models["fusenorm"]).skipped:
        raise ValueError(f"patch left modules of {type(stock).__name__} as they were: {skipped}")
    if "compile" in models:
        torch.compiler.reset()
        models["compile"].compile_repeated_blocks(fullgraph=True, dynamic=False)
    return models


def _row(work: str, way: str, time: float, kept: float | None, peak: float | None) -> Results:
    row = {"step, ms": time, "kept, GiB": kept, "peak, GiB": peak, "one token, ms": None}
    return {f"{work}: {way.replace('fusenorm', 'fusenorm.patch')}": row}


def _inference(work: str, models: dict[str, Any], call: dict[str, Tensor]) -> Results:
    @torch.no_grad()
    def step(model: Any) -> list[Tensor]:
        return [model(**call)[0]]

    device = call["hidden_states"].device
    timed = {name: functools.partial(step, model) for name, model in models.items()}
    checked = steps.agreeing(work, timed, step(models["stock"]))
    weights = sum(parameter.nbytes for parameter in models["stock"].parameters())
    results: Results = {}
    for name, time in steps.milliseconds(checked, device, 2).items():
        peak = (timing.peak_bytes(checked[name], device) + weights) / GIB
        results |= _row(work, name, time, None, peak)
    return results


def _training(work: str, models: dict[str, Any], call: dict[str, Tensor]) -> Results:
    def forward(model: Any, x: Tensor) -> Any:
        return model(**call | {"hidden_states": x})[0]

    x = call["hidden_states"].detach().requires_grad_()
    dy = torch.randn_like(x)
    timed = {n: Training(m, functools.partial(forward, m), x, dy) for n, m in models.items()}
    results: Results = {}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # see docs/diffusers.md on cuDNN's gradients
        steps.check(timed, 0.1)
        for name, time in steps.milliseconds(timed, x.device, 2).items():
            results |= _row(work, name, time, timed[name].kept_gib(), timed[name].peak_gib())
    return results


def _flux(device: torch.device, dtype: torch.dtype, peers: list[str]) -> Results:
    """With FLUX.1's sizes on a GPU."""
    import diffusers

    double, single, heads, image, text = _FLUX[device.type]
    with device:
        sizes = {"num_layers": double, "num_single_layers": single, "num_attention_heads": heads}
        stock = diffusers.FluxTransformer2DModel(**sizes).to(dtype).requires_grad_(False)
        shapes = {"hidden_states": (1, image, 64), "encoder_hidden_states": (1, text, 4096)}
        shapes |= {"pooled_projections": (1, 768), "timestep": (1,)}  # type: ignore[dict-item]
        call = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
        call |= {"img_ids": 64 * torch.rand(image, 3), "txt_ids": torch.zeros(text, 3)}
    return _inference("FLUX inference", _ways(stock, peers), call)


def _wan(device: torch.device, dtype: torch.dtype, peers: list[str]) -> Results:
    """A video model, with the sizes of Wan2.1-1.3B on a GPU."""
    import diffusers

    blocks, heads, inner, frames, side, text = _WAN[device.type]
    with device:
        sizes = {"num_layers": blocks, "num_attention_heads": heads, "ffn_dim": inner}
        stock = diffusers.WanTransformer3DModel(**sizes).to(dtype)
        call = {
            "hidden_states": torch.randn(1, 16, frames, side, side, dtype=dtype),
            "encoder_hidden_states": torch.randn(1, text, 4096, dtype=dtype),
            "timestep": torch.tensor([500]),
        }
    models = _ways(stock, peers)
    return _inference("Wan inference", models, call) | _training("Wan training", models, call)


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    if not importlib.util.find_spec("diffusers"):
        raise ValueError("--model diffusion needs diffusers: pip install diffusers")
    double, single, _, image, text = _FLUX[device.type]
    blocks, _, _, frames, side, caption = _WAN[device.type]
    return (
        f"FLUX has {double} double and {single} single blocks, on {image} + {text} tokens. "
        f"Wan has {blocks} blocks, on {frames * side * side // 4} + {caption}"
    ), _flux(device, dtype, peers) | _wan(device, dtype, peers)
