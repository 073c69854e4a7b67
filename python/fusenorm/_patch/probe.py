"""Running a module's own `forward` on small inputs, without touching the module.

A probe runs on the CPU on a twin: a copy with random parameters, whose heavy children are stand-ins
that record their calls. So it costs the same for any model size, dtype and device, `meta` included.
"""

import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fusenorm._patch import forward

Log = dict[str, list[Any]]

TOKENS = (3, 4)
# One for each token: from where an eps of 1e-12 matters, to where a clamp does.
_MAGNITUDES = (1.0, 1e-6, 30.0, 1e-3, 3.0, 1e-4, 0.3, 1e-2, 1.0, 0.1, 100.0, 1e4)
_MODULE_FIELDS = frozenset(vars(Module())) - {"training"}


class Mismatch(Exception):
    """Why a module is left as it was."""


def verdict(match: Callable[[Module], Any], module: Module) -> Any:
    """The match, or a Mismatch. The caller's random state and modes play no part."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        try:
            return match(module)
        except Mismatch as reason:
            return reason


def fingerprint(module: Module) -> tuple[Any, ...]:
    """Equal for modules that must get the same verdict."""
    settings = [
        (name, value if isinstance(value, (int, float, str, tuple, type(None))) else id(value))
        for name, value in vars(module).items()
        if name not in _MODULE_FIELDS and name != "forward"
    ]
    shapes = [(name, tuple(tensor.shape)) for name, tensor in own_tensors(module).items()]
    children = [(name, fingerprint(child)) for name, child in module.named_children()]
    return type(module), repr(settings), tuple(shapes), tuple(children)


def own_tensors(module: Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def has_parameters(module: Module) -> bool:
    return next(module.parameters(), None) is not None


def numbers(holder: object, *kinds: type) -> dict[str, Any]:
    """Its positive attributes of these types, which are the candidates for an eps or a limit."""
    fields: dict[str, Any] = getattr(holder, "__dict__", {})
    return {
        name: value for name, value in fields.items() if type(value) in kinds and 0 < value < 1e30
    }


def random(name: str, shape: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def rows(name: str, shape: tuple[int, ...], dtype: torch.dtype, largest: float = 1e4) -> Tensor:
    """`[*TOKENS, *shape]`, off centre and of many magnitudes."""
    limit = largest if dtype == torch.float32 else min(largest, 30.0)
    sizes = torch.tensor(_MAGNITUDES, dtype=torch.float32).clamp(max=limit)
    values = (random(name, (*TOKENS, *shape)) + 0.5) * sizes.view(*TOKENS, *[1] * len(shape))
    return values.to(dtype)


def twin(
    module: Module,
    dtype: torch.dtype,
    training: bool,
    stand_ins: Mapping[str, Module] | None = None,
) -> Any:
    """Without hooks. Children keep their patches, and the twin itself has none."""
    copy: Any = object.__new__(type(module))
    vars(copy).update({**vars(module), **vars(Module()), "training": training})
    for wrapper in ("forward", "_old_forward", "_compiled_call_impl"):
        vars(copy).pop(wrapper, None)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        values = None if tensor is None else random(name, tuple(tensor.shape)) / 2 + 0.75
        copy._parameters[name] = None if values is None else Parameter(values.to(dtype), False)
    for name, child in module._modules.items():
        if stand_ins and name in stand_ins:
            copy._modules[name] = stand_ins[name]
        elif child is None:
            copy._modules[name] = None
        else:
            copy._modules[name] = twin(child, dtype, training)
            if found := forward.installed(child):
                forward.install(type(found)(copy._modules[name], found.match))
    return copy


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


def projection(name: str, real: Any, log: Log, dtype: torch.dtype) -> StandIn:
    answer = rows(name, (real.out_features,), dtype)
    return StandIn(name, log, lambda *_: answer.clone())


def run_original(copy: Module, *args: Any, **kwargs: Any) -> Any:
    try:
        return type(copy).forward(copy, *args, **kwargs)
    except Exception as error:  # it is someone else's code, on inputs that it may never have met
        text = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Mismatch(f"its forward failed on the probe, with {text}") from error


def logged(log: Log, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Log:
    """What the stand-ins saw during a call, and its result."""
    log.clear()
    result = function(*args, **kwargs)
    return {**log, "the result": [result]}


def first_difference(got: Log, expected: Log) -> str | None:
    names = dict.fromkeys([*expected, *got])
    return next((name for name in names if not agree(got.get(name), expected.get(name))), None)


def agree(got: Any, expected: Any) -> bool:
    """Within 1e-5 in float32, and up to a few roundings in 16 bits. Other values must be equal."""
    if isinstance(expected, (list, tuple)):
        return (
            type(got) is type(expected)
            and len(got) == len(expected)
            and all(map(agree, got, expected))
        )
    if isinstance(expected, dict):
        same_keys = isinstance(got, dict) and got.keys() == expected.keys()
        return same_keys and all(agree(got[key], value) for key, value in expected.items())
    if not (isinstance(expected, Tensor) and isinstance(got, Tensor)):
        return type(got) is type(expected) and got == expected
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if not expected.is_floating_point():
        return torch.equal(got, expected)
    info, wanted = torch.finfo(expected.dtype), expected.double()
    size = torch.maximum(wanted.abs(), wanted.square().mean(-1, keepdim=True).sqrt()) + info.tiny
    return bool(((got.double() - wanted).abs() <= max(1e-5, 8 * info.eps) * size).all())


def dtype_note(covered: set[torch.dtype]) -> str:
    """For the report, if some of the three dtypes go to the original forward."""
    names = sorted(str(dtype).removeprefix("torch.") for dtype in covered)
    return "" if len(names) == 3 else f", in {' and '.join(names)} only"
