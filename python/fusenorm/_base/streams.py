"""Large matrix products side by side.

A product's last wave of tiles leaves part of a GPU idle, and so does the pause before the next
one. A product on a second stream fills both. That saves a linear loss 1%, but a model's layers
nothing: the card's power limit bounds those.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, accelerator

# By device, the multiplications that take it longer than two streams take the host.
_LEAST = {"cuda": 1 << 35}


def may_overlap(multiplications: int, like: Tensor) -> bool:
    """For so much work on the side, within an operator's body."""
    if multiplications < _LEAST.get(like.device.type, multiplications + 1):
        return False
    # A stream's first product makes a workspace, which must not belong to a graph.
    return not (like.is_cuda and torch.cuda.is_current_stream_capturing())


_side = functools.cache(torch.Stream)  # by device


@contextlib.contextmanager
def aside(device: torch.device, launch: Callable[[], object]) -> Iterator[None]:
    """Run `launch` beside the `with`. What comes after waits for both.

    It writes tensors that exist already and outlive the `with`, so the allocator need not know.
    """
    main, side = accelerator.current_stream(device.index), _side(device)
    side.wait_stream(main)
    try:
        with accelerator.device_index(device.index):  # setting a stream selects its device
            try:
                accelerator.set_stream(side)
                launch()
            finally:
                accelerator.set_stream(main)
        yield
    finally:
        main.wait_stream(side)
