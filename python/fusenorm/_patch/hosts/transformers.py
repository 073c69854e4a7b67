"""transformers' tensor and expert parallelism, and the hub kernels that it loads."""

import weakref
from collections.abc import Callable, Iterator

from torch.nn import Module

from fusenorm._patch.hosts.places import Place, cell_of, home_of

HUB_KERNEL = "_kernel_repo"  # an attribute of each module whose `forward` is one


def places(module: Module) -> Iterator[Place]:
    outer = vars(module).get("forward")
    if home_of(outer).endswith("tensor_parallel"):
        yield Place(cell_of(outer, "original_forward"), "cell_contents")
    if home_of(outer).endswith("expert_parallel"):
        # An exchange of tokens between ranks, and those that it chooses among.
        exchange = cell_of(outer, "implementation").cell_contents
        for part in (exchange, *getattr(exchange, "__dict__", {}).values()):
            if "experts_forward" in getattr(part, "__dict__", ()):
                yield Place(part, "experts_forward")


class UnlessPatched:
    """A class's `kernel_condition`.

    On each `train()` and `eval()`, the `kernels` package sets or removes the `forward` of every
    module whose class has a hub tag, unless that condition declines. An instance has no such door.
    """

    def __init__(self, condition: Callable[[Module], bool] | None) -> None:
        self.condition = condition
        self.patched: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()

    def __call__(self, module: Module) -> bool:
        return id(module) not in self.patched and (self.condition is None or self.condition(module))
