"""What is timed: a case's name, its inputs and the bytes that it must move."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

_OPERATIONS = ("rms_norm", "layer_norm", "add_rms_norm", "quantize", "silu_and_mul")
_NAME = re.compile(
    rf"({'|'.join(_OPERATIONS)})(\+fp8/(32|64|128|row)|\+backward)?(\+decode|\+between|\+call)?"
)

_GPU_SHAPES = {
    "rms_norm": "524288x128 16384x512 16384x1536 2048x4096 16384x4096 16384x7168 4096x32768 "
    "1024x131072",
    "layer_norm": "16384x4096",
    "add_rms_norm": "16384x4096 16384x7168",
    "add_rms_norm+fp8/128": "16384x4096 16384x7168",
    "add_rms_norm+fp8/32": "16384x7168",
    "rms_norm+fp8/128": "16384x7168",
    "quantize+fp8/128": "16384x7168",
    "silu_and_mul": "8192x28672",
    "silu_and_mul+fp8/128": "8192x28672",
    "rms_norm+backward": "524288x128 2048x4096 16384x4096 16384x7168 8192x16384",
    "layer_norm+backward": "16384x4096",
    "add_rms_norm+backward": "16384x4096",
    "rms_norm+decode": "1x4096 128x4096",
    "add_rms_norm+decode": "1x4096 128x4096 32x7168",
    "rms_norm+between": "1x4096 128x4096",
    "rms_norm+call": "1x4096",
    "rms_norm+backward+call": "2048x4096",
}
_CPU_SHAPES = {
    "rms_norm": "2048x4096 8192x7168",
    "layer_norm": "8192x4096",
    "add_rms_norm": "8192x4096",
    "add_rms_norm+fp8/128": "8192x4096",
    "silu_and_mul": "4096x16384",
    "silu_and_mul+backward": "2048x16384",
    "rms_norm+backward": "8192x4096",
    "rms_norm+call": "1x4096",
}
_SWEEP_WIDTHS = (64, 128, 264, 512, 768, 1032, 2048, 3072, 4096, 5120, 8192, 12288, 16384)


@dataclass(frozen=True)
class Inputs:
    tensors: dict[str, Tensor]  # by the names of fusenorm's parameters
    gradients: tuple[Tensor, ...]  # of the outputs, for a backward pass


@dataclass(frozen=True)
class Case:
    name: str
    rows: int
    width: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name) or (self.operation == "quantize" and not self.group):
            raise ValueError(
                f"--op: expected one of {', '.join(_OPERATIONS)}, then maybe +fp8/GROUP or "
                "+fp8/row (which quantize needs) or +backward, then maybe +decode, +between or "
                f"+call; got {self.name}"
            )
        multiple = (self.group or 1) * (2 if self.operation == "silu_and_mul" else 1)
        if self.width % multiple:
            raise ValueError(f"--shape: {self.name} needs a width that is a multiple of {multiple}")

    @property
    def shape(self) -> str:
        return f"{self.rows}x{self.width}"

    @property
    def operation(self) -> str:
        return self.name.partition("+")[0]

    @property
    def group(self) -> int | None:
        """The columns that share a scale."""
        if self.has("fp8/row"):
            return self.out_width
        found = re.search(r"fp8/(\d+)", self.name)
        return int(found[1]) if found else None

    def has(self, suffix: str) -> bool:
        return suffix in self.name.split("+")

    @property
    def is_about_latency(self) -> bool:
        return any(map(self.has, ("decode", "between", "call")))

    @property
    def out_width(self) -> int:
        return self.width // 2 if self.operation == "silu_and_mul" else self.width

    @property
    def bytes_moved(self) -> int:
        """Each input read once and each output written once."""
        x, y = (self.rows * width * self.dtype.itemsize for width in (self.width, self.out_width))
        residual = x if self.operation == "add_rms_norm" else 0
        elements = self.rows * self.out_width
        stored = elements + 4 * elements // self.group if self.group else y
        backward = 2 * x + y + residual if self.has("backward") else 0
        return x + 2 * residual + stored + backward

    def inputs(self, device: torch.device) -> Inputs:
        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=device)

        tensors = {"x": random(self.rows, self.width)}
        if self.operation == "add_rms_norm":
            tensors["residual"] = random(self.rows, self.width)
        if self.operation.endswith("norm"):
            tensors["weight"] = 1 + 0.1 * random(self.width)
        if self.operation == "layer_norm":
            tensors["bias"] = 0.1 * random(self.width)
        for tensor in tensors.values():
            tensor.requires_grad_(self.has("backward"))
        outputs = (2 if "residual" in tensors else 1) if self.has("backward") else 0
        return Inputs(tensors, tuple(random(self.rows, self.out_width) for _ in range(outputs)))


def select(
    device: torch.device, names: list[str], shapes: list[str], dtype: torch.dtype, sweep: bool
) -> list[Case]:
    """The standard cases that pass the filters; with both filters, exactly those combinations."""
    standard = _GPU_SHAPES if device.type == "cuda" else _CPU_SHAPES
    if sweep:
        elements = (128 << 20) // dtype.itemsize
        shapes = [f"{-(-elements // width)}x{width}" for width in _SWEEP_WIDTHS]
        names = names or ["rms_norm", "rms_norm+backward"]
    if names and shapes:
        pairs = [(name, shape) for name in names for shape in shapes]
    else:
        pairs = [
            (name, shape)
            for name, listed in standard.items()
            for shape in listed.split()
            if (not names or name in names) and (not shapes or shape in shapes)
        ]
    if not pairs or not set(names) <= {name for name, _ in pairs}:
        known = ", ".join(standard)
        raise ValueError(f"no standard case matches: give both --op and --shape, or one of {known}")
    if device.type != "cuda" and any("+between" in name for name in names):
        raise ValueError("--op: +between needs a GPU")
    return [Case(name, *_parse_shape(shape), dtype) for name, shape in pairs]


def _parse_shape(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not found:
        raise ValueError(f"--shape: expected ROWSxWIDTH, such as 16384x4096, got {text}")
    return int(found[1]), int(found[2])
