"""Float options that change between the calls of a compiled function.

An operator's float is a constant of the graph, so each new value would compile it again. One that
changes travels instead in the record's `numbers`, a float64 tensor on the CPU. Its own field then
holds a multiple of `_PLACE`, which no valid option can reach.
"""

import re
from typing import Any

import torch
from torch import Tensor

from fusenorm._dispatch.record import Call
from fusenorm._torch.internals import fixed_when_traced

_PLACE = 2.0**200
_first_seen: dict[tuple[object, str], float | None] = {}  # None once it has changed


def gathered(call: Call) -> dict[str, Any]:
    """While Dynamo traces: the fields to replace."""
    if "numbers" not in call.names:
        return {}
    varying = [name for name in call.floats if name != "min_amax" and _varies(getattr(call, name))]
    if not varying:
        return {}
    # Arithmetic with a tensor is the one use of a symbolic float that does not fix its value.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    fields: dict[str, Any] = {name: _stand_in(place) for place, name in enumerate(varying)}
    return {**fields, "numbers": torch.stack([one * getattr(call, name) for name in varying])}


@fixed_when_traced
def _stand_in(place: int) -> float:
    return _PLACE * (1 + place)


def value_of(field: float, numbers: Any) -> Any:
    """An option's value, from the tensor `numbers` or from its list."""
    return numbers[round(field / _PLACE) - 1] if field >= _PLACE else field


def resolved(values: tuple[Any, ...], place: int) -> tuple[Any, ...]:
    """An operator's arguments with real floats, and without `numbers`, which was at that place."""
    numbers: Tensor = values[place]
    listed = numbers.tolist()
    return tuple(
        None if index == place else value_of(value, listed) if type(value) is float else value
        for index, value in enumerate(values)
    )


def _varies(value: float | None) -> bool:
    from torch._dynamo.comptime import comptime
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if value is None or has_static_value(value):
        return False
    comptime(_fix_unless_changing)
    return not has_static_value(value)


def _fix_unless_changing(context: Any) -> None:
    """`dynamic=True` makes even `eps` symbolic, and a CUDA graph would replay one value only."""
    from torch._dynamo.symbolic_convert import TensorifyState
    from torch._inductor import config

    value = context.get_local("value")
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    node = value.as_fake().node
    # A symbol's name may differ from one compilation to the next. Where it came from does not.
    text, sources = str(node.expr), node.shape_env.var_to_sources
    origins = {
        str(symbol): str(sources.get(symbol, [symbol])[0]) for symbol in node.expr.free_symbols
    }
    key = frame.root_tx.f_code, re.sub(r"\w+", lambda name: origins.get(name[0], name[0]), text)
    if _first_seen.setdefault(key, node.hint) not in (node.hint, None):
        _first_seen[key] = None
        TensorifyState.force_specializations.discard(text)  # or PyTorch 2.11 would fix it again
    changed = torch._dynamo.config.assume_static_by_default or _first_seen[key] is None
    compiler = getattr(frame.compiler_fn, "_torchdynamo_orig_backend", frame.compiler_fn)
    graphs = config.triton.cudagraphs or getattr(compiler, "config", {}).get("triton.cudagraphs")
    if not changed or graphs or "cudagraphs" in getattr(compiler, "compiler_name", ""):
        value.force_static()
