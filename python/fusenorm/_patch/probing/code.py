"""What a function's bytecode names and stores. It needs no source."""

import dis
import functools
import sys
from types import CodeType
from typing import NamedTuple

_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}
_ITEM_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_LIBRARIES = {"torch", "fusenorm", "numpy", "einops", "kernels", "typing_extensions"}
_LIBRARIES |= sys.stdlib_module_names


class Summary(NamedTuple):
    """Of all its branches.

    Attributes:
        stores: The first attribute, global or enclosing variable that it assigns, if any.
        updates: Whether it has `a[i] = b` or `a += b`, which is harmless on a tensor of its own.
    """

    globals: frozenset[str]
    attributes: frozenset[str]
    strings: frozenset[str]
    stores: str | None
    updates: bool
    imports: bool


@functools.lru_cache(maxsize=1024)
def summary(code: CodeType) -> Summary:
    steps = list(dis.get_instructions(code))
    names = frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    reads = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
    attributes = frozenset(step.argval for step in steps if step.opname in reads)
    constants = [c for const in code.co_consts for c in _flat(const)]
    stores = (
        step.argval
        for step in steps
        if step.opname in _STORES
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
    )
    updates = any(
        step.opname in _ITEM_STORES
        or step.opname.startswith("INPLACE_")
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in steps
    )
    return Summary(
        names,
        attributes,
        frozenset(constant for constant in constants if type(constant) is str),
        next(stores, None),
        updates,
        any(step.opname == "IMPORT_NAME" for step in steps),
    )


def _flat(constant: object) -> tuple[object, ...]:
    return tuple(constant) if isinstance(constant, (tuple, frozenset)) else (constant,)


def is_library(module: object) -> bool:
    """Whether code of that module is known by its name, instead of being inspected."""
    return str(module).partition(".")[0] in _LIBRARIES
