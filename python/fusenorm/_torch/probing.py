"""What `patch` needs in order to watch the operators that a probe runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first operator would import the compiler, which takes seconds."""
        return False


@contextlib.contextmanager
def dispatching_to(mode: DispatchMode) -> Iterator[None]:
    """For this thread alone. `with mode` would also set flags that the whole process reads."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def writes(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)
