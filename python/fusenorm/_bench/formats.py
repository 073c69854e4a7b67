"""`fusenorm bench --formats`: the casts to INT8 and FP4, and `counts` with FP8."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fusenorm
from fusenorm._bench import steps
from fusenorm._bench.functions import Function, copy_of, kernel_milliseconds
from fusenorm._bench.steps import Results

_SHAPES = {"cuda": (16384, 7168), "cpu": (2048, 4096)}
_EXPERTS = 16


def _compare(case: str, call: Function, x: Tensor, share: int, peers: list[str]) -> Results:
    """The peer is our formula, compiled. One row in `share` is used."""
    ways: dict[str, Callable[[], Any]] = {"fusenorm": functools.partial(call, x)}
    if "compile" in peers:
        torch.compiler.reset()
        compiled = torch.compile(functools.partial(call, backend="native"), dynamic=False)
        ways["compile"] = functools.partial(compiled, x)
    expected = call(x, backend="native")

    def values(way: Callable[[], Any]) -> list[Tensor]:
        return [fusenorm.dequantize(way())[..., : x.shape[-2] // share, :]]

    checks = {name: functools.partial(values, way) for name, way in ways.items()}
    timed = {name: ways[name] for name in steps.agreeing(case, checks, values(lambda: expected))}
    moved = x.nbytes + expected.data.nbytes + expected.scale.nbytes
    times = kernel_milliseconds(timed | {"floor": copy_of(moved // share, x.device)}, x.device)
    return {f"{case}: {way}": {"ms": ms} for way, ms in times.items()}


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    rows, width = _SHAPES[device.type]
    x = torch.randn(rows, width, device=device, dtype=dtype)
    results: Results = {}
    norm = functools.partial(fusenorm.rms_norm, weight=1 + 0.1 * x[0])
    specs: dict[str, Any] = {
        "INT8": fusenorm.Int8(),
        "NVFP4": fusenorm.NvFp4(torch.full((1,), 300.0, device=device)),
        "MXFP4": fusenorm.MxFp4(),
    }
    for name, spec in specs.items():
        call = functools.partial(norm, quant=spec)
        results |= _compare(f"rms_norm to {name}", call, x, 1, peers)
    padded = x.unflatten(0, (_EXPERTS, -1))
    for share in (1, 8):
        counts = torch.full((_EXPERTS,), padded.shape[1] // share, dtype=torch.int32, device=device)
        options: dict[str, Any] = {"counts": counts, "quant": fusenorm.Fp8()}
        masked: Function = functools.partial(fusenorm.silu_and_mul, **options)
        results |= _compare(
            f"silu_and_mul to FP8, 1/{share} by counts", masked, padded, share, peers
        )
    return f"{rows} rows {width} wide. The floor is a copy of the bytes", results
