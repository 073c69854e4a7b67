"""For `fusenorm bench --fp8`: blocks of experts in FP8, beside 16 bits and torchao's products."""

import functools
import pkgutil
from typing import Any

import torch
from torch import Tensor

import fusenorm
from fusenorm._bench import experts, steps
from fusenorm._bench.steps import Results, Training
from fusenorm._bench.timing import relative_error

_TORCHAO = "torchao.prototype.moe_training.fp8_grouped_mm:_to_fp8_rowwise_then_scaled_grouped_mm"
# tokens, choices, experts, width, an expert's inner width
_SIZES = {
    "cuda": {
        "Qwen3-30B-A3B": (8192, 8, 128, 2048, 768),
        "Qwen3-30B-A3B, more tokens": (32768, 8, 128, 2048, 768),
        "Mixtral": (8192, 2, 8, 4096, 14336),
    },
    "cpu": {"small": (64, 2, 4, 64, 32)},
}


def _with_torchao(module: Any, ids: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    """Its products between our kernels."""
    routing = fusenorm.moe_route(ids, len(module.down_proj))
    product = functools.partial(
        pkgutil.resolve_name(_TORCHAO),
        offs=routing.offsets,
        pad_token_groups_for_grouped_mm=False,
    )
    rows = fusenorm.silu_and_mul(product(fusenorm.moe_permute(x, routing), module.gate_up_proj.mT))
    return fusenorm.moe_combine(product(rows, module.down_proj.mT), routing, weights)


def _block(sizes: tuple[int, ...], x: Tensor, has_torchao: bool) -> Results:
    """The experts have equally many rows, which spares torchao its padding."""
    tokens, choices, count, *_ = sizes
    ids = torch.arange(tokens * choices, device=x.device).view(tokens, choices) % count
    weights, dy = torch.rand_like(ids, dtype=x.dtype), torch.randn_like(x)
    stock, ways = experts.stock_experts(sizes, x.device, x.dtype), {}
    for name, fp8 in (("fusenorm.patch", False), ("fusenorm.patch in FP8", True)):
        fusenorm.patch(module := steps.sharing_weights(stock), fp8=fp8)
        forward = functools.partial(module, top_k_index=ids, top_k_weights=weights)
        ways[name] = Training(module, forward, x, dy)
    if has_torchao and x.is_cuda:
        forward = functools.partial(_with_torchao, stock, ids, weights)
        ways["torchao by row"] = Training(stock, forward, x, dy)
    return compared(ways)


def compared(ways: dict[str, Training]) -> Results:
    """The first is ours in 16 bits, and the second ours in FP8."""
    wide, narrow, *_ = ways
    expected, device = ways[wide]()[1].float(), ways[wide].x.device
    errors = {name: relative_error(way()[1].float(), expected) for name, way in ways.items()}
    if not 0 < errors[narrow] <= 0.3:  # each FP8 product adds 4%
        raise ValueError(f"{narrow} has a relative error of {errors[narrow]:.2g}")
    times = steps.milliseconds(ways, device, 3 if device.type == "cuda" else 1)
    return {
        name: {
            "ms": times[name],
            "kept, GiB": way.kept_gib(),
            "peak, GiB": way.peak_gib(),
            "% error of dx": 100 * errors[name],
        }
        for name, way in ways.items()
    }


def run(device: torch.device, dtype: torch.dtype, has_torchao: bool) -> Results:
    results: Results = {}
    for name, sizes in _SIZES[device.type].items():
        x = torch.randn(sizes[0], sizes[3], device=device, dtype=dtype, requires_grad=True)
        rows = _block(sizes, x, has_torchao).items()
        results |= {f"experts of {name}: {way}": row for way, row in rows}
    return results
