"""`fusenorm bench --fp8`: four layers of Qwen3-8B with `patch(fp8=True)`, and each kind of cast."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import fusenorm
from fusenorm._bench import fp8_experts, steps
from fusenorm._bench.functions import copy_of, kernel_milliseconds
from fusenorm._bench.model import _build
from fusenorm._bench.steps import Results, Training
from fusenorm._ops.products.fp8_casts import (
    fp8_columns,
    fp8_rows,
    fp8_rows_and_columns,
    gated_backward_and_fp8_columns,
)

_SIZES = {"cuda": (4, 4096, 4, 2048), "cpu": (1, 256, 1, 128)}  # layers, width, batch, tokens
_WIDE, _NARROW = "fusenorm.patch", "fusenorm.patch in FP8"


def _with_torchao(stock: Any, recipe: str, device: torch.device) -> Any:
    home = importlib.import_module("torchao.float8")
    config = home.Float8LinearConfig.from_recipe_name(recipe)
    vars(config)["emulate"] = device.type != "cuda"
    converted = home.convert_to_float8_training(steps.sharing_weights(stock), config=config)
    for layer in converted.layers:
        layer.compile(dynamic=False)
    return converted


def _hidden_states(stack: Any, x: Tensor) -> Tensor:
    states: Tensor = stack(inputs_embeds=x, use_cache=False).last_hidden_state
    return states


def _layers(device: torch.device, dtype: torch.dtype, has_torchao: bool) -> Results:
    layers, width, batch, tokens = _SIZES[device.type]
    stock = _build(device, layers, width, 0, experts=False).to(dtype)
    stacks = {name: steps.sharing_weights(stock) for name in (_WIDE, _NARROW)}
    for name, stack in stacks.items():
        fusenorm.patch(stack, fp8=name == _NARROW)
    if has_torchao:
        for name, recipe in (("row", "rowwise"), ("tensor", "tensorwise")):
            stacks[f"torchao by {name}, compiled"] = _with_torchao(stock, recipe, device)
    x, dy = torch.randn(2, batch, tokens, width, device=device, dtype=dtype)
    x = x.clone().requires_grad_()
    ways = {n: Training(s, functools.partial(_hidden_states, s), x, dy) for n, s in stacks.items()}
    return fp8_experts.compared(ways)


def _beside_a_copy(
    ways: Mapping[str, Callable[[], object]], moved: int, device: torch.device
) -> Results:
    times = kernel_milliseconds({**ways, "floor": copy_of(moved, device)}, device)
    floor = times.pop("floor")
    return {way: {"ms": ms, "% of copy speed": 100 * floor / ms} for way, ms in times.items()}


def _casts(x: Tensor) -> Results:
    scale = fp8_rows(x, True, True)[2]
    ways: dict[str, Callable[[], object]] = {
        "by rows": lambda: fp8_rows(x, True, False),
        "by rows, with the columns' scales": lambda: fp8_rows(x, True, True),
        "by columns, transposed": lambda: fp8_columns(x, scale),
    }
    times = _beside_a_copy(ways, x.nbytes + x.numel(), x.device)
    up, moved = torch.randn_like(x), 2 * x.nbytes + x.numel()
    gated = {"silu_and_mul by rows": lambda: fp8_rows(x, True, True, up)}
    times |= _beside_a_copy(gated, moved, x.device)
    backward = functools.partial(
        gated_backward_and_fp8_columns, x, up, torch.randn_like(x), 0, scale
    )
    dx, _, _, largest, scales = backward()
    ways = {"silu_and_mul's backward, with its result by columns": backward}
    times |= _beside_a_copy(ways, 5 * x.nbytes + x.numel(), x.device)
    both = functools.partial(fp8_rows_and_columns, dx, largest[0], scales[0])
    ways = {"by rows and by columns, with known scales": both}
    times |= _beside_a_copy(ways, x.nbytes + 2 * x.numel(), x.device)
    case = f"{x.shape[0]}x{x.shape[1]} {str(x.dtype).removeprefix('torch.')}"
    return {f"{case}: {way}": row for way, row in times.items()}


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    if not importlib.util.find_spec("transformers"):
        raise ValueError("--fp8 needs transformers: pip install transformers")
    layers, width, batch, tokens = _SIZES[device.type]
    has_torchao = "compile" in peers and importlib.util.find_spec("torchao") is not None
    results, rows = _layers(device, dtype, has_torchao), batch * tokens
    results |= fp8_experts.run(device, dtype, has_torchao)
    for shape in (rows, width // 4), (rows, width), (rows, 3 * width), (width, 3 * width):
        results |= _casts(torch.randn(shape, device=device, dtype=dtype))
    results |= _casts(torch.randn(3 * width // 2, width // 2, device=device))  # under autocast
    title = f"{layers} Qwen3 layers {width} wide on {batch} x {tokens} tokens, with backward"
    return f"{title}; blocks of experts; and the casts, beside a copy of their bytes", results
