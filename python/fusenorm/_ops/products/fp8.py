"""Block-scaled FP8 training, as in DeepSeek-V3: a linear layer's three products.

Activations and gradients have a scale for each 128 elements along the product's inner dimension,
and weights one for each 128x128 tile. All are e4m3.
"""

import functools
import warnings

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusenorm._base.formats import Fp8, Quantized
from fusenorm._ops.cast.functions import TILE, dequantize, quantize, quantize_tiles
from fusenorm._torch import internals
from fusenorm._torch.internals import is_dynamo_compiling

REQUIREMENT = "block-scaled FP8 products need Hopper and CUDA 12.9"
MULTIPLE = 16  # of every size that the GEMM takes
ACTIVATIONS = Fp8(TILE, layout="column")
ACTIVATIONS_AND_PLAIN = Fp8(TILE, layout="column", keep_unquantized=True)
_GRADIENTS = Fp8(TILE, layout="column", min_amax=1e-30)


def output(x: Quantized, weight: Tensor) -> Tensor:
    """`x @ weight.T`."""
    data, scale = quantize_tiles(_in_tiles(weight, 2), False, False, ACTIVATIONS.min_amax)
    if x.data.shape[1] % TILE:
        x = Quantized(_in_tiles(x.data.view(torch.uint8)).view(x.data.dtype), x.scale, x.spec)
    return _cut(_by_tiles(x, data, scale, weight.dtype), x.data.shape[0], weight.shape[0])


def input_gradient(dy: Tensor, weight: Tensor) -> Tensor:
    """`dy @ weight`."""
    data, scale = quantize_tiles(_in_tiles(weight, 2), False, True, ACTIVATIONS.min_amax)
    # A batched gradient's bytes cannot be viewed, so it gets its spare rows before the cast.
    padded = _in_tiles(dy, 1 if is_dynamo_compiling() or internals.is_plain(dy) else 2)
    dx = _by_tiles(quantize(padded, _GRADIENTS), data, scale.t(), dy.dtype)
    return _cut(dx, dy.shape[0], weight.shape[1])


def weight_gradient(dy: Tensor, x: Tensor) -> Tensor:
    """`dy.T @ x`."""
    a, a_scale = quantize_tiles(_in_tiles(dy), True, True, _GRADIENTS.min_amax)
    b, b_scale = quantize_tiles(_in_tiles(x), True, True, ACTIVATIONS.min_amax)
    whole = _product(Quantized(a, a_scale.t(), _GRADIENTS), b, b_scale.t(), dy.dtype)
    return _cut(whole, dy.shape[1], x.shape[1])


def _in_tiles(matrix: Tensor, dimensions: int = 1) -> Tensor:
    """With zeros up to whole tiles in its last dimensions. They change no scale and no sum."""
    rows, width = matrix.shape
    missing = (0, -width % TILE, 0, -rows % TILE if dimensions == 2 else 0)
    return pad(matrix, missing) if any(missing) else matrix


def _cut(product: Tensor, rows: int, width: int) -> Tensor:
    return product if product.shape == (rows, width) else product[:rows, :width].clone()


def _padded(a: Quantized) -> tuple[Tensor, Tensor]:
    """Its data and scales, with rows of zeros up to a count that the GEMM takes."""
    missing = -a.data.shape[0] % MULTIPLE
    if not missing:
        return a.data, a.scale
    data = pad(a.data.view(torch.uint8), (0, 0, 0, missing)).view(a.data.dtype)
    return data, pad(a.scale.t(), (0, missing), value=1.0).contiguous().t()


def _by_tiles(a: Quantized, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    # cuBLAS wants tile scales padded to four a row, and PyTorch's releases disagree on how to say
    # so. Other widths go as 1x128 groups with the tile's scale repeated, which is the same product.
    if _multiplies_fp8(b.device) and b_scale.shape[1] % 4 == 0:
        return _product(a, b, b_scale.contiguous(), dtype)
    return _product(a, b, b_scale.t().repeat_interleave(TILE, 1).t(), dtype)


def _product(a: Quantized, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b.T`."""
    if _multiplies_fp8(b.device) and a.data.numel() and b.numel():
        data, scale = _padded(a)
        product: Tensor = internals.scaled_mm(data, b.t(), scale, b_scale.t(), out_dtype=dtype)
        # A view could not be changed in place, as a layer's result may be.
        return product if data is a.data else product[: a.data.shape[0]].clone()
    with torch.autocast(b.device.type, enabled=False):
        return (dequantize(a) @ dequantize(Quantized(b, b_scale, ACTIVATIONS)).t()).to(dtype)


def _multiplies_fp8(device: torch.device) -> bool:
    return _has_fp8_gemm(device.type, device.index)


@internals.fixed_when_traced
def _has_fp8_gemm(kind: str, index: int | None) -> bool:
    return _look_for_fp8_gemm(kind, index)


def gpu_has_fp8_gemm(index: int | None) -> bool:
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    usable = internals.scaled_mm is not None and cuda >= (12, 9)
    return usable and torch.cuda.get_device_capability(index)[0] == 9


@functools.cache
def _look_for_fp8_gemm(kind: str, index: int | None) -> bool:
    if kind == "cuda" and gpu_has_fp8_gemm(index):
        return True
    warnings.warn(
        f"fp8_autocast: {REQUIREMENT}. On this {kind} device "
        "fusenorm quantises the same values but multiplies them in float32, which is slower.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False
