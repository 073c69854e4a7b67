"""Running a module's own `forward` on small inputs, without touching the module.

A probe runs on the CPU on a twin: a copy with random parameters, whose heavy children are stand-ins
that record their calls. So it costs the same for any model size, dtype and device, `meta` included.
"""

import contextlib
import copy
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode

from fusenorm._dispatch.steering import unsteered
from fusenorm._patch import forward
from fusenorm._patch.report import Mismatch
from fusenorm._torch import internals

Log = dict[str, list[Any]]

TOKENS = (3, 4)
# One for each token: from where an eps of 1e-12 matters, to where a clamp does.
_MAGNITUDES = (1.0, 1e-6, 30.0, 1e-3, 3.0, 1e-4, 0.3, 1e-2, 1.0, 0.1, 100.0, 1e4)
_MOST_ELEMENTS = 1 << 22


class _Alone(TorchDispatchMode):
    """The other ranks are not running this probe."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise Mismatch("it communicates with other ranks")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """The caller's random state, modes and traces play no part."""
    with (
        internals.without_modes(),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
        unsteered(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """DeepSpeed's ZeRO-3 empties parameters between their uses."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def own_tensors(module: Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def has_parameters(module: Module) -> bool:
    return next(module.parameters(), None) is not None


def random(name: str, shape: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def rows(name: str, shape: tuple[int, ...], dtype: torch.dtype, largest: float = 1e4) -> Tensor:
    """`[*TOKENS, *shape]`, off centre and of many magnitudes."""
    limit = largest if dtype == torch.float32 else min(largest, 30.0)
    sizes = torch.tensor(_MAGNITUDES, dtype=torch.float32).clamp(max=limit)
    values = (random(name, (*TOKENS, *shape)) + 0.5) * sizes.view(*TOKENS, *[1] * len(shape))
    return values.to(dtype)


def with_leading(x: Tensor, rank: int) -> Tensor:
    """`rows`, with that many leading dimensions."""
    leading = ((), (12,), TOKENS, (2, 3, 2), (1, 2, 3, 2), (1, 2, 1, 3, 2))[rank]
    return x.view(*leading, *x.shape[2:]) if leading else x[0, 0]


def twin(
    module: Module,
    dtype: torch.dtype,
    training: bool,
    stand_ins: Mapping[str, Module] | None = None,
) -> Any:
    """Without hooks. Children keep their patches, and the twin itself has none."""
    made: Any = object.__new__(type(module))
    for name, value in {**vars(module), **vars(Module()), "training": training}.items():
        value = _like(name, value, dtype) if isinstance(value, Tensor) else value
        # A forward may keep a log or a cache.
        vars(made)[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    forward.remove(made)
    for wrapper in ("forward", "_old_forward", "_compiled_call_impl", "_diffusers_hook"):
        vars(made).pop(wrapper, None)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        made._parameters[name] = None if tensor is None else _like(name, tensor, dtype)
    for name, child in module._modules.items():
        if stand_ins and name in stand_ins:
            made._modules[name] = stand_ins[name]
        elif child is None:
            made._modules[name] = None
        else:
            made._modules[name] = twin(child, dtype, training)
            if found := forward.installed(child):
                forward.install(made._modules[name], found)
    return made


def _like(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """One that is too large has no values, and fails the code that needs them."""
    shape = () if is_lazy(tensor) else shape_of(tensor)
    if math.prod(shape) > _MOST_ELEMENTS:
        return Parameter(torch.empty(shape, dtype=dtype, device="meta"), False)
    return Parameter((random(name, shape) / 2 + 0.75).to(dtype), False)


class StandIn(Module):
    """Notes its arguments in a log, and returns `answer(*arguments)`."""

    def __init__(self, name: str, log: Log, answer: Callable[..., Any]) -> None:
        super().__init__()
        self.name, self.log, self.answer = name, log, answer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        copies = [a.clone() if isinstance(a, Tensor) else a for a in args]
        self.log.setdefault(self.name, []).append((copies, kwargs))
        return self.answer(*args, **kwargs)


def is_projection(module: Module | None) -> bool:
    """A linear layer, or what takes its place: LoRA, or a quantised one."""
    return all(
        isinstance(getattr(module, size, None), int) for size in ("in_features", "out_features")
    )


def output_width(module: Any) -> int | None:
    """Of a projection, or of GPT-2's `Conv1D`."""
    width = module.out_features if is_projection(module) else getattr(module, "nf", None)
    return width if isinstance(width, int) else None


def is_dense(module: Module) -> bool:
    return output_width(module) is not None


def attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    try:
        with _Alone() if ranks else contextlib.nullcontext():  # type: ignore[no-untyped-call]
            return function(*args, **kwargs)
    except Exception as error:  # it is someone else's code, on inputs that it may never have met
        raise Mismatch("it does not run on a probe's small inputs on the CPU") from error


def run_original(made: Module, *args: Any) -> Any:
    return attempt(type(made).forward, made, *args)


def first_difference(got: Log, expected: Log) -> str | None:
    names = dict.fromkeys([*expected, *got])
    return next((name for name in names if not agree(got.get(name), expected.get(name))), None)


def agree(got: Any, expected: Any, *roundings: torch.dtype) -> bool:
    """Within 1e-5 in float32, and up to a few roundings in 16 bits. Other values must be equal."""
    if isinstance(expected, (list, tuple)):
        return (
            type(got) is type(expected)
            and len(got) == len(expected)
            and all(agree(*pair, *roundings) for pair in zip(got, expected, strict=True))
        )
    if isinstance(expected, dict):
        same_keys = isinstance(got, dict) and got.keys() == expected.keys()
        return same_keys and all(agree(got[key], value) for key, value in expected.items())
    if not (isinstance(expected, Tensor) and isinstance(got, Tensor)):
        simple = isinstance(expected, (int, float, str))
        return type(got) is type(expected) and (not simple or got == expected)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape) or not expected.numel():
        return False
    if not expected.is_floating_point():
        return torch.equal(got, expected)
    info, wanted = torch.finfo(expected.dtype), expected.double()
    size = torch.maximum(wanted.abs(), wanted.square().mean(-1, keepdim=True).sqrt()) + info.tiny
    allowed = max(1e-5, *(8 * torch.finfo(dtype).eps for dtype in (expected.dtype, *roundings)))
    return bool(((got.double() - wanted).abs() <= allowed * size).all())


def dtype_note(covered: set[torch.dtype]) -> str:
    """For the report, if some of the three dtypes go to the original forward."""
    names = sorted(str(dtype).removeprefix("torch.") for dtype in covered)
    return "" if len(names) == 3 else f", in {' and '.join(names)} only"
