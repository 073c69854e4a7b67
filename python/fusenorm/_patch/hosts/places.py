"""How a host library's file names what is to be changed. install.py makes and undoes the change."""

from types import CellType, FunctionType, MethodType
from typing import NamedTuple


class Place(NamedTuple):
    """An attribute of an object's own, or a closure's `cell_contents`.

    With `bound`, it holds the bare function of one of that object's methods.
    """

    holder: object
    name: str
    bound: object = None

    def get(self) -> object:
        if not isinstance(self.holder, (CellType, FunctionType)):
            return vars(self.holder).get(self.name)
        value = getattr(self.holder, self.name)
        return value if self.bound is None else MethodType(value, self.bound)


class Edit(NamedTuple):
    place: Place
    value: object


def cell_of(function: object, name: str) -> CellType:
    """A variable of a function's closure, or else a cell that holds None."""
    if not isinstance(function, FunctionType) or name not in function.__code__.co_freevars:
        return CellType(None)
    return (function.__closure__ or ())[function.__code__.co_freevars.index(name)]


def home_of(function: object) -> str:
    """A wrapper takes on the `__module__` of what it wraps, but not its globals."""
    return str(function.__globals__.get("__name__")) if isinstance(function, FunctionType) else ""
