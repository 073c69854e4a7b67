"""The experts' products in FP8 with row scales: the result, and the input's gradient.

The weights' gradients stay in 16 bits. Summed accurately, PyTorch's grouped FP8 product is hardly
quicker there, and for small experts it takes twice as long.
"""

import functools

import torch
from torch import Tensor

from fusenorm._ops.products.fp8 import MULTIPLE
from fusenorm._ops.products.fp8_by_rows import Factor, by_columns, by_rows, product, require_fp8
from fusenorm._ops.products.grouped import MOST_GROUPS, spans
from fusenorm._torch import internals


def fits(shape: tuple[int, ...]) -> bool:
    """For a matrix, or a stack of them."""
    return all(shape) and not (shape[-2] | shape[-1]) % MULTIPLE


def output(x: Factor, weight: Tensor, transposed: int, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns the scales of the weight's columns, which all the experts share."""
    if transposed:
        factor = by_columns(weight.flatten(0, 1), None)
        return _product(x, _stacked_columns(factor, weight), offsets, weight.dtype), factor.scale
    factor, scale = by_rows(weight.flatten(0, 1), True)
    assert scale is not None
    return _product(x, _stacked_rows(factor, weight), offsets, weight.dtype), scale


def input_gradient(
    dy: Tensor, weight: Tensor, transposed: int, offsets: Tensor, column_scale: Tensor
) -> Tensor:
    if transposed:
        factor = _stacked_rows(by_rows(weight.flatten(0, 1), False)[0], weight)
    else:
        factor = _stacked_columns(by_columns(weight.flatten(0, 1), column_scale), weight)
    return _product(rows_of(dy), factor, offsets, dy.dtype)


def rows_of(x: Tensor) -> Factor:
    data, scale = by_rows(x, False)[0]
    return Factor(data[: len(x)], scale[: len(x)])


def _stacked_rows(factor: Factor, weight: Tensor) -> Factor:
    return Factor(factor.data.view(weight.shape), factor.scale.view(weight.shape[:2]))


def _stacked_columns(factor: Factor, weight: Tensor) -> Factor:
    experts, rows, columns = weight.shape
    data = factor.data.view(columns, experts, rows).transpose(0, 1)
    return Factor(data, factor.scale.t().repeat(experts, 1))


@functools.cache
def _has_one_kernel(device: torch.device) -> bool:
    require_fp8(device)
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and internals.scaled_grouped_mm is not None


def _product(x: Factor, weight: Factor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows that no expert has stay unwritten."""
    if _has_one_kernel(offsets.device) and len(offsets) < MOST_GROUPS:
        factors = x.data, weight.data.mT, x.scale.view(-1), weight.scale
        y: Tensor = internals.scaled_grouped_mm(
            *factors, offsets, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        return y.to(dtype)
    y = x.data.new_empty(len(x.data), weight.data.shape[1], dtype=dtype)
    for expert, span in enumerate(spans(offsets)):
        if span.start != span.stop:  # the copy aligns the scales
            rows = Factor(x.data[span], x.scale[span].clone())
            y[span] = product(
                rows, Factor(weight.data[expert], weight.scale[expert, :, None]), dtype
            )
    return y
