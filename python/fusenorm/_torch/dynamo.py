"""Whether a float changes between the calls of a compiled function.

Dynamo's own answer will not do. `dynamic=True` makes even a constant `eps` symbolic, and a CUDA
graph would replay a symbolic float's first value for ever.
"""

import functools
import re
from typing import Any

import torch

from fusenorm._torch.internals import fixed_when_traced
from fusenorm._torch.names import private

_NEEDED = (
    "_dynamo.comptime:ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator",
    "_dynamo.symbolic_convert:TensorifyState.force_specializations",
    "_dynamo.config:assume_static_by_default",
    "_inductor.config:triton.cudagraphs",
)
_first_seen: dict[tuple[object, str], float | None] = {}  # None once it has changed


def varies(value: float | None) -> bool:
    """While Dynamo traces. A float that does not vary becomes a constant of the graph."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if value is None or has_static_value(value) or not _can_ask():
        return False
    from torch._dynamo.comptime import comptime

    comptime(_fix_unless_changing)
    return not has_static_value(value)


@fixed_when_traced
def _can_ask() -> bool:
    return _has_names()


@functools.cache
def _has_names() -> bool:
    """These are looked up late, since importing Dynamo takes a second."""
    effect = "compiles again for each value of a float option"
    return all(private(path, None, effect) is not None for path in _NEEDED)


def _fix_unless_changing(context: Any) -> None:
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
