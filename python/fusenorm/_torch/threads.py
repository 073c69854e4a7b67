"""Which thread's work the current thread is doing, where PyTorch has handed it over."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from fusenorm._torch import internals

_WORKERS = "torch.nn.parallel.parallel_apply", "parallel_apply"
_BACKWARD = "torch.autograd.graph", "_engine_run_backward"


def works_for(thread: int) -> bool:
    """Whether that thread waits for this one, in `DataParallel` or in a backward pass on a GPU."""
    frame, me = sys._current_frames().get(thread), threading.current_thread()
    if any(me in call.f_locals.get("threads", ()) for call in _calls(frame, _WORKERS)):
        return True
    # Autograd's own threads run parts of a backward pass without having started one.
    is_autograd_s = internals.is_in_backward() and not any(_calls(sys._getframe(), _BACKWARD))
    return is_autograd_s and any(_calls(frame, _BACKWARD))


def _calls(frame: FrameType | None, function: tuple[str, str]) -> Iterator[FrameType]:
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == function:
            yield frame
        frame = frame.f_back
