"""The operator `quantize_tiles`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._kernels.kernel import Kernel
from fusenorm._kernels.results import Result, Role, Tensors

TILE = 128


class TileCall(NamedTuple):
    x: Tensor
    per_column: int
    transposed: bool
    min_amax: float


class TileKernel(Kernel[TileCall]):
    name = "quantize_tiles"
    parameters = "Tensor x, int per_column, bool transposed, float min_amax"
    outputs = ("data", "scale")

    def unpack(self, values: Sequence[Any]) -> TileCall:
        return TileCall._make(values)

    def roles(self, arguments: TileCall) -> tuple[Role, ...]:
        return (Role.ROWS,)

    def results(self, arguments: TileCall) -> tuple[Result | None, ...]:
        *_, rows, width = arguments.x.shape
        down, across = (rows + TILE - 1) // TILE, (width + TILE - 1) // TILE
        shape = (width, down * TILE) if arguments.transposed else (rows, width)
        scales = down, width if arguments.per_column else across
        return (
            Result(Role.TILED, shape, torch.float8_e4m3fn, differentiable=False),
            Result(Role.TILED, scales, torch.float32, differentiable=False),
        )

    def launch(self, arguments: TileCall, outputs: Tensors) -> None:
        x, per_column, transposed, min_amax = arguments
        data, scale = outputs
        plain, turned = (None, data) if transposed else (data, None)
        _C.quantize_tiles(x, plain, turned, scale, bool(per_column), min_amax)


QUANTIZE_TILES = TileKernel()
