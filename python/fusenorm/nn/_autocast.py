"""`fp8_autocast`, and whether it is on."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterator

from fusenorm._base import checks
from fusenorm._torch import checkpoints, threads
from fusenorm._torch.internals import is_dynamo_compiling


@dataclasses.dataclass(eq=False)
class _Block:
    enabled: bool
    thread: int
    running: list[object]  # the checkpointed regions that it lies within, and will open it again
    recomputed: object


class _InGraph:
    enabled: bool | None = None  # by a block within a function that is being compiled


# Those of all threads, since PyTorch hands some of a thread's work to others.
_open: list[_Block] = []
_in_graph = _InGraph()
_this_module = sys.modules[__name__]


@contextlib.contextmanager
def fp8_autocast(enabled: bool = True) -> Iterator[None]:
    """Within the `with`, the linear layers of `fusenorm.nn` multiply in FP8.

    It holds for this thread, and for the workers of a `DataParallel` that this thread calls. A
    layer's backward pass follows its forward pass wherever it runs, and so does a checkpoint's
    recomputation.
    """
    checks.flag("enabled", enabled)
    if is_dynamo_compiling():
        outer, _in_graph.enabled = _in_graph.enabled, enabled
        try:
            yield
        finally:
            _in_graph.enabled = outer
        return
    block = _Block(enabled, threading.get_ident(), *_regions())
    _open.append(block)
    try:
        yield
    finally:
        _open.remove(block)


def is_enabled() -> bool:
    return bool(_this_module.enabled if _in_graph.enabled is None else _in_graph.enabled)


def __getattr__(name: str) -> bool:
    """`enabled` is an attribute, since compiled code's guards read those but call no function."""
    if name != "enabled":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    running, recomputed = _regions()
    blocks = [block for block in tuple(_open) if block.recomputed is recomputed]
    own = [block for block in blocks if block.thread == threading.get_ident()]
    blocks = own or [block for block in blocks if threads.works_for(block.thread)]
    enabled = blocks[-1].enabled if blocks else getattr(recomputed, "fusenorm_fp8", False)
    for region in running:
        if not (blocks and region in blocks[-1].running):
            vars(region)["fusenorm_fp8"] = enabled
    return enabled


def _regions() -> tuple[list[object], object]:
    """Only a region that ran one of our layers counts as recomputed."""
    running, recomputed = checkpoints.regions()
    return running, recomputed if hasattr(recomputed, "fusenorm_fp8") else None
