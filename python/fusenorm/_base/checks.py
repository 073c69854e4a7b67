"""Argument checks. Each error names the argument, what was expected and what came."""

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._torch import internals

FLOAT_DTYPES = internals.DTYPES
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
    if value.is_nested or not (internals.is_dynamo_compiling() or value.layout == torch.strided):
        raise wrong_value(name, "a dense tensor", "a sparse or nested one")
    if shape is None and value.dim() == 0:
        raise wrong_value(name, "at least one dimension", "a scalar")
    if shape is not None and value.shape != shape:
        raise wrong_value(name, f"shape {list(shape)}", list(value.shape))
    if device is not None:
        on_device(name, value, device)


def on_device(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise wrong_value(name, f"a tensor on {device}", f"one on {value.device}")


def broadcasts(size: int, whole: int) -> bool:
    """A size that depends on data is taken to be the whole one, as in PyTorch's own operators."""
    if not torch.compiler.is_compiling():
        return size == 1 or size == whole
    from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

    return guard_or_false(size == 1) or guard_or_true(size == whole)


def always_within(size: int, least: int, most: int) -> bool:
    """A size that a compiled graph leaves open is not, so that no guard is added for it."""
    if not torch.compiler.is_compiling():
        return least <= size <= most
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(least <= size) and statically_known_true(size <= most)


def like(name: str, value: object, x: Tensor, *dtypes: torch.dtype) -> None:
    """An optional tensor of x's shape and device."""
    if value is not None:
        tensor(name, value, dtypes=dtypes, shape=x.shape, device=x.device)


def per_column(name: str, value: object, x: Tensor) -> None:
    """An optional weight or bias."""
    if value is not None:
        tensor(name, value, shape=(x.shape[-1],), device=x.device)


def number(name: str, value: object, *, at_least: float = -_FLOAT32_MAX) -> None:
    """A signature tells apart the bounds 0 and 1e-30 only: see src/python/signature.cpp."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise wrong_type(name, "a float", value)
    if not at_least <= value <= _FLOAT32_MAX:
        bound = "" if at_least == -_FLOAT32_MAX else f" of at least {at_least}"
        raise wrong_value(name, f"a finite float32 number{bound}", value)


def size(name: str, value: object, *, at_most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise wrong_type(name, "an int", value)
    if at_most is not None and not 1 <= value <= at_most:
        raise wrong_value(name, f"1 to {at_most}", value)
    if value < 1:
        raise wrong_value(name, "at least 1", value)


def integer(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise wrong_type(name, "an int", value)
    if not -(2**63) <= value < 2**63:
        raise wrong_value(name, "a number that fits int64", value)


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
        if internals.needs_gradient([value]):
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
    if not internals.is_dynamo_compiling():
        _C.check_overlaps(
            tuple(
                (name, value, name in outputs, name in rows)
                for name, value in tensors.items()
                if value is not None and internals.is_plain(value) and 0 < value.dim() <= 8
            )
        )
