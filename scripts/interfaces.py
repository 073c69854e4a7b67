"""The wall time of an RMSNorm in bfloat16, through each of Python's interfaces and PyTorch's own.

examples/cpp/timing.cpp times the same calls from C++ and C.
"""

import copy
import functools
from collections.abc import Callable

import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusenorm
from fusenorm._bench import report, steps

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = [(3, 1000), (12345, 5000)]


def microseconds(rows: int, width: int) -> dict[str, float]:
    x = torch.randn(rows, width, device=DEVICE, dtype=torch.bfloat16)
    stock = LlamaRMSNorm(width).to(x)
    fusenorm.patch(patched := copy.deepcopy(stock))
    ways: dict[str, Callable[[torch.Tensor], object]] = {
        "fusenorm.rms_norm": lambda x: fusenorm.rms_norm(x, stock.weight),
        "fusenorm.nn.RMSNorm": fusenorm.nn.RMSNorm(width).to(x),
        "a patched LlamaRMSNorm": patched,
        "F.rms_norm": lambda x: torch.nn.functional.rms_norm(x, (width,), stock.weight, 1e-6),
        "torch.nn.RMSNorm": torch.nn.RMSNorm(width, 1e-6).to(x),
        "LlamaRMSNorm": stock,
    }
    calls = {name: functools.partial(way, x) for name, way in ways.items()}
    with torch.no_grad():
        times = steps.milliseconds(calls, DEVICE, 50 if x.is_cuda else 1)
    return {name: 1e3 * ms for name, ms in times.items()}


def main() -> None:
    columns = [microseconds(*shape) for shape in SHAPES]
    lines = [[name, *(report.duration(times[name]) for times in columns)] for name in columns[0]]
    print(report.markdown([["microseconds", *(f"{r}x{w}" for r, w in SHAPES)], *lines]))


if __name__ == "__main__":
    main()
