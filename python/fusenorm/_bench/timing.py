"""How a case is checked and timed. All times are microseconds a call."""

import contextlib
import functools
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusenorm._bench import contenders
from fusenorm._bench.cases import Case, Inputs
from fusenorm._torch.internals import pytree

Step = Callable[[], Any]

_ROTATION_BYTES = 400_000_000  # several times any L2 cache
_DECODE_CALLS = 200
_START_UP = """
import sys, time, torch
x = torch.ones(8, 4096, device=sys.argv[1]).bfloat16()
x[0, 0].item()
start = time.perf_counter()
import fusenorm
imported = time.perf_counter()
fusenorm.rms_norm(x, x[0])[0, 0].item()
print(1e3 * (imported - start), 1e3 * (time.perf_counter() - imported))
"""


def make_inputs(case: Case, device: torch.device) -> list[Inputs]:
    rotates = device.type == "cuda" and not case.is_about_latency
    count = min(-(-_ROTATION_BYTES // case.bytes_moved), 1000) if rotates else 1
    return [case.inputs(device) for _ in range(count)]


def step_of(function: contenders.Function, inputs: Inputs) -> Step:
    tensors = tuple(inputs.tensors.values())

    def both_passes() -> Any:
        outputs = function(*tensors)
        gradients = torch.autograd.grad(outputs, tensors, inputs.gradients)
        return pytree.tree_map(Tensor.detach, outputs), gradients

    return both_passes if inputs.gradients else functools.partial(function, *tensors)


def expected_results(case: Case, inputs: Inputs) -> list[Tensor]:
    """The formulas on float32 copies."""
    tensors = {
        k: t.detach().float().requires_grad_(t.requires_grad) for k, t in inputs.tensors.items()
    }
    wide = Inputs(tensors, tuple(gradient.float() for gradient in inputs.gradients))
    return _comparable(case, step_of(contenders.eager(case), wide)())


def relative_error(got: Tensor, wanted: Tensor) -> float:
    return float((got - wanted).norm() / wanted.norm())


def check(case: Case, step: Step, expected: Sequence[Tensor]) -> None:
    """Raise ValueError unless the step computes the case, up to its dtypes' rounding."""
    for index, (got, wanted) in enumerate(zip(_comparable(case, step()), expected, strict=True)):
        error = relative_error(got, wanted)
        allowed = 1e-4 if case.dtype == torch.float32 else 2e-2
        if not error <= (5e-2 if case.group and index == 0 else allowed):
            raise ValueError(f"result {index} of {case.name} has a relative error of {error:.2g}")


def _comparable(case: Case, results: Any) -> list[Tensor]:
    tensors = [leaf.float() for leaf in pytree.tree_leaves(results)]
    if not case.group:
        return tensors
    data, scales, *rest = tensors
    return [data * scales.repeat_interleave(case.group, -1), *rest]


def measure_on_gpu(case: Case, steps: Sequence[Step]) -> float:
    return graph_time(steps, _DECODE_CALLS if case.has("decode") else max(2 * len(steps), 16))


def measure_between_products(step: Step, inputs: Inputs) -> float:
    """What the step adds to a chain of matrix products, each of which writes the step's x anew."""
    x = inputs.tensors["x"].detach()
    source, identity = x.clone(), torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    product = functools.partial(torch.mm, source, identity.t(), out=x)

    def difference() -> float:
        both = _captured([lambda: (product(), step())], _DECODE_CALLS)
        alone = _captured([product], _DECODE_CALLS)
        return statistics.median(both() - alone() for _ in range(11))

    # The products take several times as long as the step, so their drift must cancel.
    return statistics.median(difference() for _ in range(9))


def measure_start_up(device: torch.device) -> dict[str, float]:
    """Milliseconds, in a new process where PyTorch has already started the device."""
    output = subprocess.check_output([sys.executable, "-c", _START_UP, device.type], text=True)
    return dict(zip(("import", "first call"), map(float, output.split()), strict=True))


def to_copy(case: Case, device: torch.device) -> Tensor:
    """Its copy moves the case's bytes, half of them read and half written."""
    return torch.rand(case.bytes_moved // 8, device=device)


def measure_copy_on_gpu(case: Case, sets: int, device: torch.device) -> float:
    sources = [to_copy(case, device) for _ in range(sets)]
    # Which of the driver's copy and a kernel's is quicker depends on the size.
    return min(
        measure_on_gpu(case, [functools.partial(copy, source) for source in sources])
        for copy in (torch.clone, torch.neg)
    )


def graph_time(steps: Sequence[Step], calls: int) -> float:
    """The median replay of a CUDA graph that takes the steps in turn."""
    replay = _captured(steps, calls)
    return statistics.median(replay() for _ in range(11))


def _captured(steps: Sequence[Step], calls: int) -> Callable[[], float]:
    """A function that replays the graph once, and returns its time."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        steps[0]()
    graph = torch.cuda.CUDAGraph()
    kept: list[Any] = [None] * len(steps)  # so that the outputs rotate as well
    with torch.cuda.graph(graph, stream=stream):
        for index, step in itertools.islice(itertools.cycle(enumerate(steps)), calls):
            kept[index] = step()

    def replay() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / calls

    return replay


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that the step has allocated at one time."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes, initial=0))


def seconds_a_call(step: Step, calls: int, device: torch.device) -> float:
    """The wall time of that many calls, until the device has finished them, over their number."""
    start = time.perf_counter()
    for _ in range(calls):
        step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def wall_times(
    steps: Mapping[str, Step],
    device: torch.device,
    turns: int,
    contexts: Mapping[str, Any] | None = None,
) -> dict[str, float]:
    """Medians of batches of about 20 ms. The steps take turns, since a host's speed drifts."""

    def batch(name: str, calls: int) -> float:
        with (contexts or {}).get(name, contextlib.nullcontext()):
            return seconds_a_call(steps[name], calls, device)

    for name in steps:
        batch(name, 1)
    calls = {name: max(1, int(0.02 / batch(name, 3))) for name in steps}
    times = [{name: batch(name, calls[name]) for name in steps} for _ in range(turns)]
    return {name: statistics.median(turn[name] for turn in times) * 1e6 for name in steps}
