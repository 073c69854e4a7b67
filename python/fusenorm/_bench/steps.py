"""What the benchmarks of whole layers and models share: training steps, timed in turns."""

import copy
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from fusenorm._bench.timing import peak_bytes, relative_error, seconds_a_call

Results = dict[str, dict[str, float | None]]  # by contender, then by column
GIB = 2**30


class Training:
    """A module's forward and backward pass on one input."""

    def __init__(
        self, module: Module, forward: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor
    ) -> None:
        self.module, self.forward, self.x, self.dy = module, forward, x, dy
        self.inputs = [tensor for tensor in (x, *module.parameters()) if tensor.requires_grad]

    def __call__(self) -> tuple[Tensor, Tensor]:
        y = self.forward(self.x)
        dx, *_ = torch.autograd.grad(y, self.inputs, self.dy)
        return y.detach(), dx

    def kept_gib(self) -> float | None:
        """What the forward pass leaves allocated for backward, besides its result."""
        if not self.x.is_cuda:
            return None
        before = torch.cuda.memory_allocated()
        y = self.forward(self.x)
        return (torch.cuda.memory_allocated() - before - y.nbytes) / GIB

    def peak_gib(self) -> float | None:
        """The most that a step allocates, and its parameters."""
        if not self.x.is_cuda:
            return None
        weights = sum(parameter.nbytes for parameter in self.module.parameters())
        return (peak_bytes(self, self.x.device) + weights) / GIB


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def check(steps: Mapping[str, Training], allowed: float) -> None:
    """Raise ValueError unless each step's result and first gradient are near the first one's."""
    expected = None
    for name, step in tqdm(steps.items(), "checking", leave=False, disable=None):
        results = [tensor.float() for tensor in step()]
        expected = expected or results
        error = max(
            relative_error(got, wanted) for got, wanted in zip(results, expected, strict=True)
        )
        if not error <= allowed:
            raise ValueError(f"{name} has a relative error of {error:.2g}")


def agreeing(
    case: str, steps: Mapping[str, Callable[[], list[Tensor]]], expected: list[Tensor]
) -> dict[str, Callable[[], Any]]:
    """The steps that give these results. Ours must; a peer that does not is named and left out."""
    found: dict[str, Callable[[], Any]] = {}
    for name, step in steps.items():
        try:
            for index, (got, wanted) in enumerate(zip(step(), expected, strict=True)):
                error = relative_error(got.float(), wanted.float())
                if not error <= 2e-2:
                    raise ValueError(f"result {index} has a relative error of {error:.2g}")
            found[name] = step
        except Exception as fault:  # a peer's limits are a result, and no reason to stop
            if name == "fusenorm":
                raise
            print(f"{name} failed on {case}: {fault}".splitlines()[0], file=sys.stderr)
    return found


def milliseconds(
    steps: Mapping[str, Callable[[], Any]], device: torch.device, calls: int
) -> dict[str, float]:
    """Median wall times. Contenders take turns, since a GPU's clock follows its recent load."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for order in tqdm(balanced_orders(list(steps)), "timing", leave=False, disable=None):
        for name in order:
            seconds_a_call(steps[name], 1, device)
            times[name].append(1e3 * seconds_a_call(steps[name], calls, device))
    return {name: statistics.median(values) for name, values in times.items()}


def balanced_orders(names: list[str]) -> list[list[str]]:
    """A Williams design: each name comes twice at each place, and twice after each other name."""
    count = len(names)
    zigzag = [(place + 1) // 2 * (-1) ** place for place in range(count)]
    orders = [[names[(start + shift) % count] for shift in zigzag] for start in range(count)]
    return orders + [order[::-1] for order in orders]
