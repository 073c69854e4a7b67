"""Float options that change between the calls of a compiled function.

An operator's float is a constant of the graph, so each new value would compile it again. One that
changes travels instead in the record's `numbers`, a float64 tensor on the CPU. Its own field then
holds a multiple of `_PLACE`, which no valid option can reach.
"""

from typing import Any

import torch
from torch import Tensor

from fusenorm._dispatch.record import Call
from fusenorm._torch.dynamo import varies
from fusenorm._torch.internals import fixed_when_traced

_PLACE = 2.0**200


def gathered(call: Call) -> dict[str, float | Tensor]:
    """While Dynamo traces: the fields to replace."""
    if "numbers" not in call.names:
        return {}
    varying = [name for name in call.floats if name != "min_amax" and varies(getattr(call, name))]
    if not varying:
        return {}
    # Arithmetic with a tensor is the one use of a symbolic float that does not fix its value.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    fields = {name: _stand_in(place) for place, name in enumerate(varying)}
    return {**fields, "numbers": torch.stack([one * getattr(call, name) for name in varying])}


@fixed_when_traced
def _stand_in(place: int) -> float:
    return _PLACE * (1 + place)


def value_of(field: float, numbers: Any) -> Any:
    """An option's value, from the tensor `numbers` or from its list."""
    return numbers[round(field / _PLACE) - 1] if field >= _PLACE else field


def resolved(values: tuple[Any, ...], place: int) -> tuple[object, ...]:
    """An operator's arguments with real floats, and without `numbers`, which was at that place."""
    numbers: Tensor = values[place]
    listed = numbers.tolist()
    return tuple(
        None if index == place else value_of(value, listed) if type(value) is float else value
        for index, value in enumerate(values)
    )
