"""`fusenorm bench --mixers`: the mixers beside flash-linear-attention and transformers' code."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusenorm
from fusenorm._bench import steps
from fusenorm._bench.functions import Function, copy_of, kernel_milliseconds, run_step
from fusenorm._bench.steps import Results

# Batch, tokens and heads. transformers' code launches thousands of kernels, so it gets the first.
_SHAPES = {
    "cuda": [(8, 1024, 16), (1, 8192, 16), (8, 1024, 32), (1, 8192, 32)],
    "cpu": [(1, 512, 4)],
}
_WIDTH = 128
_PLAIN, _FLA = "transformers", "flash-linear-attention"


class _Case(NamedTuple):
    name: str
    inputs: list[Tensor]
    ways: dict[str, Function]
    moved: int = 0  # the bytes of one of its large tensors, if memory bounds it


def _found(module: str, name: str) -> Any:
    with contextlib.suppress(ImportError):
        return getattr(importlib.import_module(module), name, None)
    return None


def _written(model: str, name: str) -> Any:
    """transformers' own code, without the decorator that would look for another package."""
    found = _found(f"transformers.models.{model}.modeling_{model}", name)
    if isinstance(found, torch.nn.Module):  # with `kernels` installed
        found = inspect.getclosurevars(type(found).forward).nonlocals["func"]
    return inspect.unwrap(found)


def _ways(ours: Function, *others: tuple[str, Any, Function]) -> dict[str, Function]:
    """Each of the others is a name, a function if it is installed, and how to call that."""
    return {"fusenorm": ours} | {n: functools.partial(call, f) for n, f, call in others if f}


def _cases(
    shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype
) -> Iterator[_Case]:
    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, device=device, dtype=dtype)

    def from_fla(module: str, name: str) -> Any:
        return _found(f"fla.{module}", name) if device.type == "cuda" else None

    def plain(model: str, name: str) -> Any:
        return _written(model, name) if shape == _SHAPES[device.type][0] else None

    channels = 3 * shape[2] * _WIDTH
    x, weight = random(*shape[:2], channels), random(channels, 4)
    ways = _ways(
        lambda: fusenorm.causal_conv1d(x, weight, activation="silu")[0],
        (
            _FLA,
            from_fla("modules.causal_conv1d", "causal_conv1d"),
            lambda f: f(x, weight, activation="silu")[0],
        ),
        (_PLAIN, plain("qwen3_5", "causal_conv1d_fn"), lambda f: f(x.mT, weight, None, "silu").mT),
    )
    yield _Case("causal_conv1d", [x, weight], ways, x.nbytes)

    q, k, v = (random(*shape, _WIDTH) for _ in range(3))
    g, beta = -0.1 * random(*shape).float().sigmoid(), random(*shape).sigmoid()

    def delta(function: Function) -> Any:
        return function(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True)[0]

    ways = _ways(
        lambda: fusenorm.gated_delta_rule(q, k, v, g, beta, normalize_qk=True)[0],
        (_FLA, from_fla("ops.gated_delta_rule", "chunk_gated_delta_rule"), delta),
        (_PLAIN, plain("qwen3_5", "torch_chunk_gated_delta_rule"), delta),
    )
    yield _Case("gated_delta_rule", [q, k, v, g, beta], ways)

    def as_mamba(function: Function) -> Any:
        """Its step is -g, by which it also multiplies x."""
        return function(v / -g[..., None], -g, -g.new_ones(shape[2]), k, q, 64).to(dtype)

    ways = _ways(
        lambda: fusenorm.gated_scan(q, k, v, g)[0],
        (
            _FLA,
            from_fla("ops.simple_gla", "chunk_simple_gla"),
            lambda f: f(q, k, v, g=g, scale=1.0)[0],
        ),
        (_PLAIN, plain("mamba2", "mamba2_chunk_scan"), as_mamba),
    )
    yield _Case("gated_scan", [q, k, v, g], ways)


def _decoding(batch: int, heads: int, device: torch.device, dtype: torch.dtype) -> _Case:
    q, k, v = torch.randn(3, batch, 1, heads, _WIDTH, device=device, dtype=dtype)
    g, beta = torch.rand(2, batch, 1, heads, device=device)
    state = torch.randn(batch, heads, _WIDTH, _WIDTH, device=device)
    g.neg_()

    def ours() -> Tensor:
        return fusenorm.gated_delta_rule(q, k, v, g, beta, normalize_qk=True, state=state)[0]

    return _Case("gated_delta_rule", [q], {"fusenorm": ours}, state.nbytes)


def _compare(title: str, case: _Case, dy: list[Tensor] | None) -> Results:
    device = case.inputs[0].device
    every = {way: functools.partial(run_step, f, case.inputs, dy) for way, f in case.ways.items()}
    timed = steps.agreeing(title, every, every["fusenorm"]())
    slow = {_PLAIN: timed.pop(_PLAIN)} if _PLAIN in timed else {}
    if case.moved:  # x and y; then x, dy and dx
        timed["copy of its bytes"] = copy_of(case.moved * (2 if dy is None else 5), device)
    is_gpu = device.type == "cuda"
    wall = steps.milliseconds(timed, device, 5 if is_gpu else 1)
    wall |= steps.milliseconds(slow, device, 1)
    busy = kernel_milliseconds(timed, device) if is_gpu else {}
    return {
        f"{title}: {way}": {"wall, ms": ms, "from a graph, ms": busy.get(way)}
        for way, ms in wall.items()
    }


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    results: Results = {}
    for shape in _SHAPES[device.type]:
        for case in _cases(shape, device, dtype):
            title = f"{shape[0]}x{shape[1]}, {shape[2]} heads, {case.name}"
            for tensor in case.inputs:
                tensor.requires_grad_()
            results |= _compare(title, case, None)
            results |= _compare(f"{title}+backward", case, [torch.randn_like(case.inputs[0])])
    for batch in (1, 64) if device.type == "cuda" else (1,):
        case = _decoding(batch, 32, device, dtype)
        results |= _compare(f"{batch}x1 with a state, 32 heads, {case.name}", case, None)
    return f"Heads of {_WIDTH}. The convolution has 4 taps, for q, k and v together", results
