"""Operations that the layers and the drop-in modules use, but that are not public."""

from typing import Any

from torch import Tensor

from fusenorm import _norms
from fusenorm._families.activation import ACTIVATIONS, ActivationCall
from fusenorm._families.add import Adds
from fusenorm._families.cast import Tiles
from fusenorm._families.norm import NORMS
from fusenorm._families.rope import ROPES
from fusenorm._fp8 import Fp8
from fusenorm._kernels.add import AddCall
from fusenorm._kernels.rope import RopeCall
from fusenorm._kernels.tiles import TileCall
from fusenorm._native.norm import RMS
from fusenorm._registry import Op


def activation(x: Tensor, kind: int, gated: bool, *, quant: Fp8 | None = None) -> Any:
    """Any of the kernels' activations, gated or not."""
    return ACTIVATION._dispatch(ActivationCall(x, kind=kind, gated=gated, quant=quant), None)


def add(x: Tensor, residual: Tensor) -> Tensor:
    """The new residual of `add_rms_norm`, without the norm."""
    return ADD._dispatch(AddCall(x, residual), None)  # type: ignore[no-any-return]


def quantize_tiles(
    x: Tensor, per_column: bool, transposed: bool, min_amax: float
) -> tuple[Tensor, Tensor]:
    """e4m3 of a matrix, with a scale for each 128x128 tile or for each column of one.

    Returns the data, or its transpose with the rows padded to whole tiles; and the scales, with a
    row for each row of tiles.
    """
    data, scale = QUANTIZE_TILES._dispatch(TileCall(x, int(per_column), transposed, min_amax), None)
    return data, scale


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`qk_norm_rope` without the norm."""
    return ROPE._dispatch(RopeCall(q, k, None, None, cos, sin, 0), None)  # type: ignore[no-any-return]


ROPE = Op(rope, ROPES, q_weight=None, k_weight=None, normalise=0)
ACTIVATION = Op(activation, ACTIVATIONS)
ADD = Op(add, Adds())
QUANTIZE_TILES = Op(quantize_tiles, Tiles())
# RMSNorm with a bias, under names of their own: a back end of `rms_norm` would drop the bias.
BIASED_RMS_NORM = Op(_norms.layer_norm, NORMS, "biased_rms_norm", kind=RMS, adds=False)
ADD_BIASED_RMS_NORM = Op(_norms.add_layer_norm, NORMS, "add_biased_rms_norm", kind=RMS, adds=True)
