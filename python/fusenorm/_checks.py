"""Argument checks. Each error names the argument, what was expected and what came."""

import torch
from torch import Tensor

from fusenorm import _C, _torch

FLOAT_DTYPES = _torch.DTYPES
_OF_SIZE = {torch.int32: torch.float32, torch.float8_e8m0fnu: torch.float8_e4m3fn}
_FLOAT32_MAX = 3.4028234663852886e38


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name}: expected {expected}, got {type(value).__name__}")


def wrong_value(name: str, expected: object, got: object) -> ValueError:
    return ValueError(f"{name}: expected {expected}, got {got}")


def tensor(
    name: str,
    value: object,
    *,
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES,
    shape: tuple[int, ...] | None = None,
    device: torch.device | None = None,
) -> None:
    """Without a `shape`, any with at least one dimension passes."""
    if not isinstance(value, Tensor):
        raise wrong_type(name, "a tensor", value)
    if value.dtype not in dtypes:
        expected = " or ".join([str(dtype) for dtype in dict.fromkeys(dtypes)])
        raise TypeError(f"{name}: expected dtype {expected}, got {value.dtype}")
    # Dynamo may not read a layout while it traces a backward pass, and refuses sparse ones itself.
    if value.is_nested or not (_torch.is_dynamo_compiling() or value.layout == torch.strided):
        raise wrong_value(name, "a dense tensor", "a sparse or nested one")
    if shape is None and value.dim() == 0:
        raise wrong_value(name, "at least one dimension", "a scalar")
    if shape is not None and value.shape != shape:
        raise wrong_value(name, f"shape {list(shape)}", list(value.shape))
    if device is not None and value.device != device:
        raise wrong_value(name, f"a tensor on {device}", f"one on {value.device}")


def like(name: str, value: object, x: Tensor, *dtypes: torch.dtype) -> None:
    """An optional tensor of x's shape and device."""
    if value is not None:
        tensor(name, value, dtypes=dtypes, shape=x.shape, device=x.device)


def per_column(name: str, value: object, x: Tensor) -> None:
    """An optional weight or bias."""
    if value is not None:
        tensor(name, value, shape=(x.shape[-1],), device=x.device)


def number(name: str, value: object, *, at_least: float = -_FLOAT32_MAX) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise wrong_type(name, "a float", value)
    if not at_least <= value <= _FLOAT32_MAX:
        bound = "" if at_least == -_FLOAT32_MAX else f" of at least {at_least}"
        raise wrong_value(name, f"a finite float32 number{bound}", value)


def size(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise wrong_type(name, "an int", value)
    if value < 1:
        raise wrong_value(name, "at least 1", value)


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise wrong_type(name, "a bool", value)


def float_dtype(name: str, value: object) -> None:
    if not isinstance(value, torch.dtype):
        raise wrong_type(name, "a torch.dtype", value)
    if value not in FLOAT_DTYPES:
        raise TypeError(f"{name}: expected float32, float16 or bfloat16, got {value}")


def one_of(name: str, value: object, kind: type, choices: tuple[object, ...]) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind)):
        raise wrong_type(name, f"one of {choices}", value)
    if value not in choices:
        raise wrong_value(name, f"one of {choices}", repr(value))


def no_gradient(name: str, tensors: dict[str, Tensor | None], remedy: str) -> None:
    """Refuse an inference-only option where it would cut a gradient."""
    for source, value in tensors.items():
        if _torch.needs_gradient([value]):
            raise ValueError(
                f"{name}: expected no gradient to be needed, since it is for inference, but "
                f"{source} requires one. Use torch.no_grad(), or {remedy}."
            )


def writes(
    outputs: dict[str, Tensor | None],
    rows: dict[str, Tensor | None],
    others: dict[str, Tensor | None],
) -> None:
    """Check the tensors that a call writes to. Each may be exactly one of the `rows` it reads."""
    written = [name for name, value in outputs.items() if value is not None]
    if not written:
        return
    tensors = {**outputs, **rows, **others}
    no_gradient(written[0], tensors, "take the returned tensor")
    if _torch.is_dynamo_compiling():
        return
    arguments: list[str | Tensor | bool] = []
    for name, value in tensors.items():
        if value is not None and _torch.is_plain(value) and 0 < value.dim() <= 8:
            # Only the size of an element matters, and the binding knows no scale dtypes.
            sized = value.view(_OF_SIZE[value.dtype]) if value.dtype in _OF_SIZE else value
            arguments += [name, sized, name in outputs, name in rows]
    _C.check_overlaps(*arguments)
