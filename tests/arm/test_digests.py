"""The stored digests, from kernels built for Arm and run under qemu. `make test-arm` runs this."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import fusenorm
import promises
from fusenorm._base.formats import LAYOUTS
from support import bits

REPLAY = [
    "qemu-aarch64",
    "-L",
    "/usr/aarch64-linux-gnu",
    Path(__file__).parents[2] / "build/arm/replay",
]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
CALLS = promises.seeded_calls("cpu")


class Call:
    def __init__(self):
        self.memory, self.fields, self.results = bytearray(), {}, []

    def place(self, field, data, result=False):
        """A result starts as garbage, whatever `data` holds."""
        self.memory += bytes(-len(self.memory) % 16)
        self.fields[field] = start = len(self.memory)
        self.memory += b"\xee" * len(data) if result else data
        self.results += [slice(start, len(self.memory))] * result

    def view(self, field, tensor, result=False):
        tensor = tensor.contiguous()
        self.place(f"{field}.data", bits(tensor).numpy().tobytes(), result)
        self.fields[f"{field}.dtype"] = DTYPES.index(tensor.dtype)
        self.fields[f"{field}.rank"] = tensor.dim()
        self.fields[f"{field}.shape"] = " ".join(map(str, tensor.shape))
        self.fields[f"{field}.strides"] = " ".join(map(str, tensor.stride()))

    def quantized(self, like):
        spec, scales = like.spec, bytes(like.scale.untyped_storage().tolist())
        self.view("out.y.fp8.data", like.data, True)
        self.place("out.y.fp8.scales", scales, True)
        self.fields["out.y.fp8.scale_bytes"] = len(scales)
        self.fields["out.y.fp8.options.group"] = spec.group or 0
        self.fields["out.y.fp8.options.power_of_two"] = int(spec.power_of_two)
        self.fields["out.y.fp8.options.layout"] = LAYOUTS.index(spec.layout)


@pytest.mark.parametrize("label", CALLS)
def test_arm_reproduces_the_stored_digest(label):
    (name, arguments, spec), call = CALLS[label], Call()
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            call.view(f"in.{key}", value)
        else:
            call.fields[f"in.{key}"] = 1 * value
    if name.endswith("_norm"):
        call.fields["in.kind"] = ["rms", "layer", "l2"].index(name.split("_")[-2])
    if spec is None:
        fields = ("q", "k") if "q" in arguments else ("y.plain", "new_residual")
        shapes = pytree.tree_leaves(getattr(fusenorm, name)(**arguments))
        for field, like in zip(fields, shapes, strict=False):
            call.view(f"out.{field}", like, True)
    else:
        call.quantized(getattr(fusenorm, name)(**arguments, quant=spec))
    command = [*REPLAY, name, *[f"{field}={value}" for field, value in call.fields.items()]]
    memory = np.frombuffer(subprocess.check_output(command, input=call.memory), np.uint8)
    digest = promises.digest(memory[result] for result in call.results)
    assert digest == promises.read("digests.json")[label]
