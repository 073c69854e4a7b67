"""FP8 products in which each factor has a scale for each run of its inner dimension.

Those are the only scales, but for one a tensor, that Ada, Hopper and Blackwell all take.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusenorm._dispatch.steering import thread, unsteered
from fusenorm._ops.products import fp8
from fusenorm._ops.products.fp8_casts import (
    fp8_columns,
    fp8_rows,
    fp8_rows_and_columns,
    gated_backward_and_fp8_columns,
)
from fusenorm._torch import internals

_ALIGNMENT = 16  # bytes
_Result = TypeVar("_Result")
Scales = tuple[Tensor, Tensor]  # of a matrix: its rows' largest magnitudes, and its columns' scales


class Factor(NamedTuple):
    data: Tensor  # [rows, inner]
    scale: Tensor  # [rows, 1]


def by_rows(
    x: Tensor,
    columns: bool,
    up: Tensor | None = None,
    kind: int = 0,
    rounding: torch.dtype | None = None,
) -> tuple[Factor, Tensor | None]:
    """Of x, or of its gated activation. With `columns`, also the scales that `by_columns` needs."""
    up = up if up is None else aligned(up)
    data, scale, column_scale = _cast(fp8_rows, aligned(x), True, columns, up, kind, rounding)
    return Factor(data, scale), column_scale


def by_columns(x: Tensor, scale: Tensor | None) -> Factor:
    """Of `x.T`."""
    x = aligned(x)
    scale = _cast(fp8_rows, x, False, True)[2] if scale is None else scale
    return Factor(_cast(fp8_columns, x, scale), scale)


def by_both(x: Tensor, known: Scales | None = None) -> tuple[Factor, Factor]:
    """Of x and of `x.T`."""
    data, scale, transposed, found = _cast(fp8_rows_and_columns, aligned(x), *known or ())
    return Factor(data, scale), Factor(transposed, found if known is None else known[1])


def gated_backward(
    gate: Tensor, up: Tensor, dy: Tensor, kind: int, scale: Tensor
) -> tuple[Tensor, Tensor, Factor, list[Scales]]:
    """Of `y = act(gate) * up`: two gradients, `by_columns(y, scale)`, the gradients' scales."""
    dgate, dup, transposed, largest, scales = _cast(
        gated_backward_and_fp8_columns, aligned(gate), aligned(up), aligned(dy), kind, scale
    )
    return (
        dgate,
        dup,
        Factor(transposed, scale),
        [*zip(largest.unbind(), scales.unbind(), strict=True)],
    )


def _cast(operation: Callable[..., _Result], *arguments: Any) -> _Result:
    """A layer has some thirty casts, and even a `with` that does nothing takes four calls."""
    if not thread.steered:
        return operation(*arguments)
    with unsteered():
        return operation(*arguments)


def aligned(x: Tensor) -> Tensor:
    """The matrix, or a copy of it whose rows the casts take."""
    apart, step = x.stride()
    start = x.data_ptr() if internals.is_plain(x) else x.storage_offset() * x.itemsize
    fits = step == 1 and not (start | apart * x.itemsize) % _ALIGNMENT
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def product(
    a: Factor, b: Factor, dtype: torch.dtype, bias: Tensor | None = None, long: bool = False
) -> Tensor:
    """`a @ b.T + bias`, with a's padding.

    The tensor cores' own sums are narrower than float32. A `long` sum, as over the tokens, is
    therefore moved to float32 as it goes, which takes some of their time.
    """
    if not a.data.is_cuda:
        with torch.autocast(a.data.device.type, enabled=False):
            wide = (a.data.float() @ b.data.float().t()) * a.scale * b.scale.t()
            return (wide if bias is None else wide + bias).to(dtype)
    written = dtype if _writes_any_dtype(a.data.device) else torch.bfloat16
    # Only this kind of bias is taken by the kernels of every card.
    fused = bias is not None and bias.dtype == written == torch.bfloat16
    own = aligned(bias[None])[0] if fused and bias is not None else None
    y: Tensor = internals.scaled_mm(
        a.data, b.data.t(), a.scale, b.scale.t(), own, None, written, not long
    )
    y = y if written == dtype else y.to(dtype)
    return y if fused or bias is None else y + bias


def require_fp8(device: torch.device) -> None:
    """A CPU multiplies the same FP8 values in float32."""
    if device.type in ("cpu", "meta"):
        return
    name = f"a device of type {device.type}"
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        if capability >= (8, 9) and torch.version.cuda and internals.scaled_mm is not None:
            return
        name = f"{torch.cuda.get_device_name(device)} ({capability[0]}.{capability[1]})"
    raise ValueError(
        "fp8: expected a GPU with FP8 products in PyTorch, which is one of compute capability 8.9"
        f" or later (Ada, Hopper, Blackwell), got {name}"
    )


@functools.cache
def _writes_any_dtype(device: torch.device) -> bool:
    """cuBLAS does. Where that has no row scales, PyTorch's own kernel writes bfloat16."""
    require_fp8(device)
    return fp8.gpu_has_fp8_gemm(device.index)
