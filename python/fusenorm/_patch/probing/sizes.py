"""A tensor's size as a probe hands it to the code: an int that tells when it decides a branch."""

import operator
from collections.abc import Callable
from typing import Any


class Size(int):
    """`decides(is_width)` is called when it is compared with something that other calls may pass.

    A width is a size of the dimensions that the fusion works along. The others count tokens.
    """

    decides: Callable[[bool], None]
    is_width: bool

    def __new__(cls, value: int, is_width: bool, decides: Callable[[bool], None]) -> "Size":
        size = super().__new__(cls, value)
        size.is_width, size.decides = is_width, decides
        return size

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        self.decides(self.is_width)
        return hash(_plain(self))


def _plain(value: Any) -> Any:
    return int.__add__(value, 0) if isinstance(value, Size) else value


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[[Size, Any], Any]:
    def compare(size: Size, other: Any) -> Any:
        left, right = _plain(size), _plain(other)
        if isinstance(other, Size):
            # Sizes that are equal, or two widths, are so by the layout that each site checks.
            if left != right and not (size.is_width and other.is_width):
                size.decides(False)
        elif isinstance(other, (int, float)) and not right <= 0 < left:
            size.decides(size.is_width)
        return function(left, right)

    return compare


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Size, Any], Any]:
    def compute(size: Size, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        result = function(*(_plain(size), _plain(other))[:: -1 if reflected else 1])
        is_width = size.is_width and getattr(other, "is_width", True)
        if function is operator.mod and is_width and _plain(other) == 2:
            return result  # whatever has halves has an even width
        if type(result) is int and (function is not operator.mod or result == 0):
            return Size(result, is_width, size.decides)
        if function is operator.mod or not is_width:
            size.decides(is_width)
        return result

    return compute


def _conversion(kind: type) -> Callable[[Size], Any]:
    def convert(size: Size) -> Any:
        if not size.is_width:
            size.decides(False)
        return kind(_plain(size))

    return convert


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    setattr(Size, f"__{_name}__", _arithmetic(getattr(operator, _name), False))
    setattr(Size, f"__r{_name}__", _arithmetic(getattr(operator, _name), True))
for _kind in (int, float):
    setattr(Size, f"__{_kind.__name__}__", _conversion(_kind))
