"""A probe's inputs, and when two results count as the same."""

import zlib

import torch
from torch import Tensor

TOKENS = (3, 4)
# One for each token: from where an eps of 1e-12 matters, to where a usual clamp does.
_MAGNITUDES = (1.0, 1e-6, 30.0, 1e-3, 3.0, 1e-4, 0.3, 1e-2, 1.0, 0.1, 100.0, 1e4)


def random(name: str, shape: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def rows(name: str, shape: tuple[int, ...], dtype: torch.dtype, largest: float = 1e4) -> Tensor:
    """`[*TOKENS, *shape]`, off centre and of many magnitudes."""
    limit = largest if dtype == torch.float32 else min(largest, 30.0)
    sizes = torch.tensor([*_MAGNITUDES[:-1], limit], dtype=torch.float32).clamp(max=limit)
    values = (random(name, (*TOKENS, *shape)) + 0.5) * sizes.view(*TOKENS, *[1] * len(shape))
    return values.to(dtype)


def with_leading(x: Tensor, rank: int) -> Tensor:
    """`rows`, with that many leading dimensions."""
    leading = ((), (12,), TOKENS, (2, 3, 2), (1, 2, 3, 2), (1, 2, 1, 3, 2))[rank]
    return x.view(*leading, *x.shape[2:]) if leading else x[0, 0]


def agree(got: object, expected: object, *roundings: torch.dtype, within: float = 1e-5) -> bool:
    """Whether they are that close in float32, or up to a few roundings in 16 bits."""
    if isinstance(expected, (list, tuple)) and isinstance(got, type(expected)):
        pairs = zip(got, expected, strict=False)
        return len(got) == len(expected) and all(
            agree(*pair, *roundings, within=within) for pair in pairs
        )
    if not (isinstance(expected, Tensor) and isinstance(got, Tensor)):
        return got is None and expected is None
    if (got.dtype, got.shape) != (expected.dtype, expected.shape) or not expected.numel():
        return False
    if expected.is_complex():
        got, expected = (torch.view_as_real(t.resolve_conj()) for t in (got, expected))
    if not expected.is_floating_point():
        return torch.equal(got, expected)
    info, wanted = torch.finfo(expected.dtype), expected.double()
    size = torch.maximum(wanted.abs(), wanted.square().mean(-1, keepdim=True).sqrt()) + info.tiny
    allowed = max(within, *(8 * torch.finfo(dtype).eps for dtype in (expected.dtype, *roundings)))
    return bool(((got.double() - wanted).abs() <= allowed * size).all())


def dtype_note(covered: set[torch.dtype]) -> str:
    """For the report, if some of the three dtypes run as written."""
    names = sorted(str(dtype).removeprefix("torch.") for dtype in covered)
    return "" if len(names) == 3 else f", in {' and '.join(names)} only"
