"""The DTensor rule of every operator: rows may be sharded, columns may not.

Importing DTensor takes longer than all of fusenorm, so the rules wait for the program to do it.
DTensor caches what a call returns by its arguments from the first int on, so a record's first field
that is no tensor must be an int.
"""

import functools
import threading
from typing import Any

from fusenorm._dispatch.record import Call, Role, Spec
from fusenorm._torch import internals

_waiting: list[type[Call]] = []
_lock = threading.Lock()


def enrol(record: type[Call]) -> None:
    _waiting.append(record)


@internals.fixed_when_traced
def register_if_needed() -> None:
    if not (_waiting and internals.dtensor_is_imported()):
        return
    from torch.distributed.tensor.experimental import register_sharding

    with _lock:
        for record in _waiting:
            register_sharding(record.operator)(functools.partial(_strategies, record))
        _waiting.clear()


def _strategies(record: type[Call], *values: Any) -> list[tuple[list[object], list[object]]]:
    """Each acceptable choice of placements on one mesh dimension: (outputs', arguments')."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    fields = {
        name: Spec(value.shape, value.tensor_meta.dtype) if hasattr(value, "tensor_meta") else value
        for name, value in zip(record.names, values, strict=False)
    }
    call = record(**fields)
    inputs = call.roles()
    results = call.results()
    outputs = {name: result.role for name, result in results.items()}
    rank = len(call.first().shape)

    def placement(name: str, role: Role | None, dim: int | None) -> object:
        if dim is None or role in (None, Role.SHARED):
            return Replicate()
        if role is Role.TOKENS:
            shape = fields[name].shape
            own = dim - (rank - 1 - len(shape))
            return Shard(own) if 0 <= own < len(shape) - 1 and shape[own] != 1 else Replicate()
        if role is Role.SAMPLES and name in fields:
            return Replicate() if fields[name].shape[dim] == 1 else Shard(dim)
        if role is Role.SAMPLES:
            return Partial() if results[name].shape[dim] == 1 else Shard(dim)
        if role in (Role.HEADS, Role.HEAD_SUMS) and dim == rank - 2:
            return Shard(0)
        if role is Role.HEADS:
            return Replicate()
        return Partial() if role in (Role.SUM, Role.HEAD_SUMS) else Shard(dim)

    # Shards of flattened rows line up with x's only if there was nothing to flatten.
    roles = {*inputs.values(), *outputs.values()}
    local = not roles & {Role.TILED, Role.WHOLE} and (Role.FLAT_ROWS not in roles or rank == 2)
    return [
        (
            [placement(name, outputs.get(name), dim) for name in record.outputs],
            [placement(name, inputs[name], dim) if name in inputs else None for name in fields],
        )
        for dim in [None, *range(rank - 1 if local else 0)]
    ]
