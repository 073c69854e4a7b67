"""What the caller on this thread is known not to read of a module's results."""

import contextlib
import threading
from collections.abc import Iterator

from torch.nn import Module


class _Thread(threading.local):
    logits: Module | None = None


thread = _Thread()


@contextlib.contextmanager
def logits_of(module: Module | None) -> Iterator[None]:
    outer, thread.logits = thread.logits, module
    try:
        yield
    finally:
        thread.logits = outer
