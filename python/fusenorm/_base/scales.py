"""The shape, strides and padding of each scale layout. src/core/scales.hpp places the bytes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusenorm._base.formats import FP8, NVFP4


class ScaleLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    # For a column-major layout, the distance between columns: the row count with its padding.
    # A shape of three dimensions is then several such matrices in a row.
    pitch: int | None = None

    def strides(self) -> tuple[int, ...]:
        assert self.pitch is not None
        return (*[self.shape[2] * self.pitch for _ in self.shape[2:]], 1, self.pitch)

    def padded_size(self) -> int:
        assert self.pitch is not None
        return math.prod([*self.shape[:-2], self.shape[-1], self.pitch])

    def empty(self, like: Tensor) -> Tensor:
        if self.pitch is None:
            return like.new_empty(self.shape, dtype=self.dtype)
        return self.view_of(like.new_empty((self.padded_size(),), dtype=self.dtype))

    def view_of(self, buffer: Tensor) -> Tensor:
        """The scales in a buffer that also holds their padding."""
        return buffer if self.pitch is None else buffer.as_strided(self.shape, self.strides())

    def buffer_of(self, scale: Tensor) -> Tensor:
        """The inverse of `view_of`."""
        return scale if self.pitch is None else scale.as_strided((self.padded_size(),), (1,))

    def holds(self, scale: Tensor) -> bool:
        """Whether a kernel can use this real tensor's memory as it is, padding and all."""
        if self.pitch is None or scale.numel() == 0:
            return scale.is_contiguous()
        room = scale.untyped_storage().nbytes() // scale.element_size() - scale.storage_offset()
        steps = zip(self.shape, scale.stride(), self.strides(), strict=True)
        apart = all(size == 1 or stride == wanted for size, stride, wanted in steps)
        return apart and bool(room >= self.padded_size())


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def group_count(width: int, group: int | None) -> int:
    return (width + group - 1) // group if group else min(width, 1)


def scale_layout(
    shape: Sequence[int], group: int | None, layout: str, each: bool = False, format: int = FP8
) -> ScaleLayout:
    """For data of this shape. A `group` of 0 or None is the whole row.

    With `each`, the data is `[E, T, width]`, and every one of the E has scales of its own.
    """
    if each:
        one = scale_layout(shape[1:], group, layout, format=format)
        return ScaleLayout((shape[0], *one.shape), one.dtype, one.pitch)
    groups = group_count(shape[-1], group)
    byte = torch.float8_e4m3fn if format == NVFP4 else torch.float8_e8m0fnu
    if layout == "row":
        return ScaleLayout((*shape[:-1], groups), byte if format >= NVFP4 else torch.float32)
    rows = math.prod(shape[:-1])
    if layout == "column":
        return ScaleLayout((rows, groups), torch.float32, rows)
    if layout == "column_aligned":
        return ScaleLayout((rows, groups), torch.float32, round_up(rows, 4))
    if layout == "packed_ue8m0":
        return ScaleLayout((rows, (groups + 3) // 4), torch.int32, round_up(rows, 4))
    return ScaleLayout((round_up(rows, 128) * round_up(groups, 4),), byte)
