"""Times functions of tensors beside each other, with or without their backward passes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fusenorm._bench import steps, timing
from fusenorm._bench.steps import GIB, Results

Function = Callable[..., Any]


class Kernel(NamedTuple):
    ours: Function
    formula: Function
    inputs: list[Tensor]
    forward_bytes: int
    backward_bytes: int


def _step(function: Function, inputs: list[Tensor], dy: Any) -> list[Tensor]:
    with torch.set_grad_enabled(dy is not None):
        outputs = pytree.tree_leaves(function())
    gradients = () if dy is None else torch.autograd.grad(outputs, inputs, dy)
    return [*[y.detach() for y in outputs], *gradients]


def compare(
    case: str,
    functions: dict[str, Function],
    floor: Callable[[], Any] | None,
    inputs: list[Tensor],
    dy: Any,
) -> Results:
    """The first function is the reference. With `dy`, the backward pass is timed too."""
    device = inputs[0].device
    timed = {way: functools.partial(_step, f, inputs, dy) for way, f in functions.items()}
    checked = steps.agreeing(case, timed, next(iter(timed.values()))())
    calls = 20 if device.type == "cuda" else 2
    times = steps.milliseconds(checked | ({"floor": floor} if floor else {}), device, calls)
    peaks = {way: timing.peak_bytes(step, device) / GIB for way, step in checked.items()}
    return {f"{case}: {way}": {"ms": ms, "peak, GiB": peaks.get(way)} for way, ms in times.items()}


def copy_of(size: int, device: torch.device) -> Callable[[], Any]:
    """A copy that reads and writes so many bytes in all."""
    target, source = torch.ones(2, size // 2, dtype=torch.uint8, device=device)
    return functools.partial(target.copy_, source)


def compare_kernels(kernels: dict[str, Kernel], peers: list[str]) -> Results:
    results: Results = {}
    for name, (ours, eager, inputs, forward, backward) in kernels.items():
        ways, device = {"eager": eager, "fusenorm": ours}, inputs[0].device
        if "compile" in peers:
            torch.compiler.reset()
            ways["compile"] = torch.compile(eager, dynamic=False)
        functions: dict[str, Function] = {n: functools.partial(f, *inputs) for n, f in ways.items()}
        results |= compare(name, functions, copy_of(forward, device), inputs, None)
        dy = [torch.randn_like(y) for y in pytree.tree_leaves(ours(*inputs))]
        floor = copy_of(forward + backward, device)
        results |= compare(f"{name}+backward", functions, floor, inputs, dy)
    return results
