"""Measures a job that passes over the same batches again and again."""

import collections
import re
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.profiler import ProfilerActivity

from fusenorm._bench.steps import GIB

# Inductor names its pointwise kernels after their neighbours, which may be attention.
_ATTENTION = re.compile(r"(?!triton_).*(flash|fmha|sdpa|attention|attn|cudnn::fusion)", re.I)
_ENOUGH_SECONDS, _ENOUGH_PASSES = 3, 5
_KERNELS_KEPT = 25


@dataclass
class Kernel:
    """Its time and its launches in a step."""

    name: str
    ms: float = 0
    launches: float = 0


@dataclass
class Result:
    figures: dict[str, float | None]  # the table's row
    passes: list[float]  # ms a step in each pass that was not profiled, the warm-up's first
    kernels: list[Kernel]
    checks: dict[str, float] = field(default_factory=dict)  # which must agree with stock's
    report: str = ""


def kernel_times(spans: Iterable[tuple[int, int, str]], steps: int) -> tuple[float, list[Kernel]]:
    """The busy ms of a step, and its kernels, slowest first. A span is in nanoseconds."""
    busy = reached = 0
    durations = collections.defaultdict(list)
    for start, end, name in sorted(spans):
        busy += max(0, end - max(start, reached))  # since kernels may overlap
        reached = max(reached, end)
        durations[name].append(end - start)
    kernels = [Kernel(n, sum(ns) / 1e6 / steps, len(ns) / steps) for n, ns in durations.items()]
    return busy / 1e6 / steps, sorted(kernels, key=lambda kernel: -kernel.ms)


def attention_ms(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.ms for kernel in kernels if _ATTENTION.match(kernel.name))


def _peak_bytes() -> int:
    """With the scratch memory of CUDA graphs, which counts as free but serves nothing else."""
    pooled = [s for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"])]
    scratch: int = sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)
    return torch.cuda.max_memory_allocated() + scratch


class Clock:
    """Some passes warm up, some are timed, and on a GPU a last one is profiled.

    The clock starts when it is made, so what is done before the first pass counts as start-up.
    """

    def __init__(self, device: torch.device, steps: int, warm_ups: int) -> None:
        self._on_gpu, self._steps, self._warm_ups = device.type == "cuda", steps, warm_ups
        self._seconds: list[float] = []
        self._profile: torch.profiler.profile | None = None
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._start = self._now()

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def end_pass(self) -> bool:
        """Whether that was the last one."""
        now = self._now()
        if self._profile is not None:
            self._profile.stop()
            return True
        self._seconds.append(now - self._start)
        self._start = now
        timed = self._seconds[self._warm_ups :]
        if sum(timed) < _ENOUGH_SECONDS and len(timed) < _ENOUGH_PASSES:
            return False
        if self._on_gpu:
            self._profile = torch.profiler.profile(activities=[ProfilerActivity.CUDA])
            self._profile.start()
        return not self._on_gpu

    def result(self) -> Result:
        steady = statistics.median(self._seconds[self._warm_ups :])
        step = 1e3 * steady / self._steps
        # The raw events, since PyTorch takes minutes to build its tree of so many.
        profiler = self._profile.profiler if self._profile else None
        events = profiler.kineto_results.events() if profiler and profiler.kineto_results else []
        spans = [
            (event.start_ns(), event.end_ns(), event.name())
            for event in events
            if event.device_type().name == "CUDA" and not event.is_user_annotation()
        ]
        busy, kernels = kernel_times(spans, self._steps)
        figures = {
            "step, ms": step,
            "GPU busy, ms": busy if spans else None,
            "busy, %": 100 * busy / step if spans else None,
            "attention, ms": attention_ms(kernels) if spans else None,
            "peak, GiB": _peak_bytes() / GIB if self._on_gpu else None,
            "start-up, s": max(0, sum(self._seconds[: self._warm_ups]) - self._warm_ups * steady),
        }
        passes = [1e3 * seconds / self._steps for seconds in self._seconds]
        return Result(figures, passes, kernels[:_KERNELS_KEPT])
