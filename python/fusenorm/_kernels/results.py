"""How a kernel describes its tensors, so that allocation, vmap and sharding need no more."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from fusenorm import _torch
from fusenorm._scales import ScaleLayout

Tensors = tuple[Tensor | None, ...]


class Role(enum.Enum):
    ROWS = enum.auto()  # has x's leading dimensions, and each row depends on that row alone
    TOKENS = enum.auto()  # one row for all the heads of a token, like RoPE's cos
    SHARED = enum.auto()  # the same for every row, like a weight
    SUM = enum.auto()  # a sum over the rows, like a weight's gradient
    FLAT_ROWS = enum.auto()  # one row for each of x's, in a column-major matrix
    TILED = enum.auto()  # rows interleaved in a flat buffer


PER_ROW = (Role.ROWS, Role.TOKENS)


class Result(NamedTuple):
    role: Role
    shape: tuple[int, ...]
    dtype: torch.dtype
    pitch: int | None = None  # see ScaleLayout
    differentiable: bool = True

    def empty(self, like: Tensor) -> Tensor:
        return ScaleLayout(self.shape, self.dtype, self.pitch).empty(like)


def optional(role: Role, shape: tuple[int, ...], dtype: torch.dtype | None) -> Result | None:
    """A result that is wanted if it has a dtype."""
    return None if dtype is None else Result(role, shape, dtype)


def with_placeholders(outputs: Tensors, like: Tensor) -> tuple[Tensor, ...]:
    """Operators cannot return None. No real output is boolean, so an empty one stands for it."""
    return tuple([_torch.empty_vector(like, torch.bool) if t is None else t for t in outputs])


def without_placeholders(outputs: Tensors) -> Tensors:
    return tuple(None if t is None or t.dtype == torch.bool else t for t in outputs)
