"""The DTensor rule of every operator: rows may be sharded, columns may not.

Importing DTensor takes longer than all of fusenorm, so the rules wait for the program to do it.
"""

import functools
import threading
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from fusenorm import _torch
from fusenorm._kernels.results import Role

if TYPE_CHECKING:
    from fusenorm._kernels.kernel import Kernel

_waiting: list["Kernel[Any]"] = []
_lock = threading.Lock()


def enrol(kernel: "Kernel[Any]") -> None:
    _waiting.append(kernel)


@_torch.fixed_when_traced
def register_if_needed() -> None:
    if not (_waiting and _torch.dtensor_is_imported()):
        return
    from torch.distributed.tensor.experimental import register_sharding

    with _lock:
        for kernel in _waiting:
            register_sharding(kernel.operator)(functools.partial(_strategies, kernel))
        _waiting.clear()


def _strategies(kernel: "Kernel[Any]", *values: Any) -> list[tuple[list[Any], list[Any]]]:
    """Each acceptable choice of placements on one mesh dimension: (outputs', arguments')."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    is_tensor = [hasattr(value, "tensor_meta") for value in values]
    arguments = kernel.unpack(
        [
            SimpleNamespace(shape=value.shape, dtype=value.tensor_meta.dtype) if tensor else value
            for value, tensor in zip(values, is_tensor, strict=True)
        ]
    )
    leading = dict(enumerate(kernel.roles(arguments)))
    inputs = [leading.get(i, Role.SHARED) if tensor else None for i, tensor in enumerate(is_tensor)]
    outputs = [result.role if result else Role.SHARED for result in kernel.results(arguments)]

    def strategy(placements: dict[Role, Any]) -> tuple[list[Any], list[Any]]:
        return (
            [placements.get(role, Replicate()) for role in outputs],
            [role and placements.get(role, Replicate()) for role in inputs],
        )

    # Shards of flattened rows line up with x's only if there was nothing to flatten.
    rank = len(values[0].shape)
    roles = {*inputs, *outputs}
    local = Role.TILED not in roles and (Role.FLAT_ROWS not in roles or rank == 2)
    strategies = [strategy({})]
    for dim in range(rank - 1 if local else 0):
        tokens = Shard(dim) if dim < rank - 2 else Replicate()
        rows = dict.fromkeys((Role.ROWS, Role.FLAT_ROWS), Shard(dim))
        strategies.append(strategy({**rows, Role.TOKENS: tokens, Role.SUM: Partial()}))
    return strategies
