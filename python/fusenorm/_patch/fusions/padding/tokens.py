"""Watches a layer's operators, and stops at the first that lets one token depend on another."""

import contextlib
import math
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode

from fusenorm._patch.probing.purity import Stopped, is_inspected
from fusenorm._patch.probing.sizes import Size
from fusenorm._patch.probing.watch import tensors_in
from fusenorm._torch import probing as private

_FILLS = re.compile(r"(new_)?(empty|zeros|ones|full|rand|randn)(_like|_strided)?|expand")
_BY_ELEMENT = re.compile(
    r"_to_copy|clone|copy|alias|detach|permute|transpose|t|(un)?squeeze|stack|view_as_(real|complex)"
    r"|fill|zero|bernoulli|uniform|normal|native_dropout|masked_fill|embedding|repeat|softplus|glu"
)
_KEEPS_ZEROS = re.compile("_to_copy|clone|mul|mm|bmm|silu")
_ALONG_ROWS = re.compile("native_layer_norm|_fused_rms_norm|constant_pad_nd|mm|addmm|bmm|baddbmm")


class Watch:
    """One run with that many tokens, a prime which divides no other size.

    Attributes:
        mask: What stands for the mask. Only `attention` may touch it.
        attending: Each module that has called `attention`, with the code that made the call.
        has_mixed: Whether a mixer's function has run.
        numbers: The scalars that the operators have computed with.
    """

    def __init__(self, tokens: int, attention: FunctionType) -> None:
        self.tokens, self.attention = tokens, attention.__code__
        self.mask = torch.ones(1, 1, tokens, tokens, dtype=torch.bool)
        self.others: list[Tensor] = []
        self.attending: list[tuple[Module, CodeType]] = []
        self.numbers: set[float] = set()
        self.reason, self.is_attending = "", False
        self.is_mixing = self.has_mixed = False
        self.blanks: dict[int, Tensor] = {}  # by their memory

    def blank(self, tensor: Tensor) -> Tensor:
        """Notes that it is zero at the padding before a sequence, whatever the weights are."""
        self.blanks[private.memory_of(tensor)] = tensor
        return tensor

    def is_blank(self, tensor: Tensor) -> bool:
        return private.memory_of(tensor) in self.blanks

    @contextlib.contextmanager
    def mixing(self) -> Iterator[None]:
        """Unwatched, for a function that gets the borders."""
        self.is_mixing = self.has_mixed = True
        try:
            yield
        finally:
            self.is_mixing = False

    def untouchable(self) -> Tensor:
        """Stands for an argument that the layer only passes on, and that therefore stays padded."""
        self.others.append(torch.zeros(()))
        return self.others[-1]

    def stop(self, reason: str) -> NoReturn:
        self.reason = self.reason or reason
        raise Stopped

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with private.dispatching_to(_Operators(self)), _Functions(self):
            yield

    def dims(self, tensor: Tensor) -> list[int]:
        """Those that count tokens."""
        return [dim for dim, size in enumerate(tensor.shape) if size and not size % self.tokens]


class _Functions(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch, kwargs, caller = self._watch, kwargs or {}, sys._getframe(1)
        if watch.is_mixing:
            return func(*args, **kwargs)
        frame: FrameType | None = caller
        while frame is not None and frame.f_code is not watch.attention:
            frame = frame.f_back
        closed = watch.others if frame else [*watch.others, watch.mask]
        if any(t is other for t in tensors_in([*args, *kwargs.values()]) for other in closed):
            watch.stop("reads its mask, or another tensor that has no entry for each token")
        if frame is not None and func is functional.scaled_dot_product_attention:
            self._note(frame, kwargs)
        watch.is_attending = frame is not None
        result = func(*args, **kwargs)
        if frame or not (isinstance(result, (int, torch.Size)) and is_inspected(caller)):
            return result
        sizes = [self._size(n) for n in (result if isinstance(result, torch.Size) else [result])]
        return torch.Size(sizes) if isinstance(result, torch.Size) else sizes[0]

    def _note(self, frame: FrameType, kwargs: dict[str, Any]) -> None:
        watch, given = self._watch, frame.f_locals
        expected = {"dropout_p": given["dropout"], "scale": given["scaling"], "is_causal": False}
        heads = [watch.dims(given[name]) for name in ("query", "key", "value")]
        plain = all(kwargs.get(name) == value for name, value in expected.items())
        if not (plain and heads == [[2]] * 3 and kwargs.get("attn_mask") is watch.mask):
            watch.stop("attends with a bias, or with another mask than it was given")
        assert frame.f_back is not None
        watch.attending.append((given["module"], frame.f_back.f_code))

    def _size(self, size: int) -> int:
        if type(size) is not int or not size or size % self._watch.tokens:
            return size
        return Size(size, False, lambda _: self._watch.stop("branches on its number of tokens"))


def _without_drawing(func: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Zeros, since the process's generator must stay as it is."""
    if private.writes(func):
        return args[0]
    given = [arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args]
    options = {name: v.to("meta") if isinstance(v, Tensor) else v for name, v in kwargs.items()}
    result = func(*given, **options | dict.fromkeys({"device"} & {*options}, "meta"))
    zeros = [torch.zeros_like(y, device="cpu") for y in tensors_in([result])]
    return tuple(zeros) if isinstance(result, tuple) else zeros[0]


class _Operators(private.DispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch, name, kwargs = self._watch, func.overloadpacket.__name__.rstrip("_"), kwargs or {}
        if name in ("mm", "addmm"):  # no value matters, and the weights may be large
            result = args[-2].new_zeros(len(args[-2]), args[-1].shape[1])
        elif torch.Tag.nondeterministic_seeded in func.tags:
            result = _without_drawing(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if watch.is_attending or watch.is_mixing:
            return result
        given = private.arguments_of(func, args, kwargs)
        inputs = [tensor for tensor in tensors_in(list(given.values())) if watch.dims(tensor)]
        outputs = list(tensors_in([result]))
        if not inputs:
            if any(map(watch.dims, outputs)) and not _FILLS.fullmatch(name):
                watch.stop(f"makes values for each place in the row, with aten.{name}")
        elif not (outputs and all(self._keeps(func, name, given, inputs, y) for y in outputs)):
            watch.stop(f"mixes its tokens outside attention, with {func.namespace}.{name}")
        if torch.Tag.pointwise in func.tags:
            watch.numbers.update(v for v in given.values() if isinstance(v, (int, float)))
        if watch.blanks:
            self._follow_zeros(func, name, inputs, outputs)
        return result

    def _follow_zeros(
        self, func: Any, name: str, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        watch, blanks = self._watch, list(map(self._watch.is_blank, inputs))
        stays = all(blanks) if name == "cat" else _KEEPS_ZEROS.fullmatch(name) and any(blanks)
        for y in outputs:
            if private.writes(func):
                watch.blanks.pop(private.memory_of(y), None)
            elif stays and inputs:
                watch.blank(y)

    def _keeps(
        self, func: Any, name: str, given: dict[str, Any], inputs: list[Tensor], y: Tensor
    ) -> bool:
        """Whether each token's part of y comes from that token's part of the inputs alone."""
        watch = self._watch
        if not y.numel():
            return True
        if func.namespace != "aten" or any(len(watch.dims(t)) != 1 for t in (*inputs, y)):
            return False
        x, (dim,), (new,) = inputs[0], watch.dims(inputs[0]), watch.dims(y)
        if name in ("view", "_unsafe_view"):
            return math.prod(x.shape[:dim]) == math.prod(y.shape[:new])
        if x.shape[dim] != y.shape[new]:
            return False
        if (
            torch.Tag.pointwise in func.tags
            or _BY_ELEMENT.fullmatch(name)
            or _FILLS.fullmatch(name)
        ):
            return True
        if _ALONG_ROWS.fullmatch(name):
            along = len(given.get("normalized_shape", ())) or len(given.get("pad", "..")) // 2
            return dim < x.dim() - along and all(t is not given.get("mat2") for t in inputs)
        if name == "index":
            return not watch.dims(given["self"])
        dims = given.get("dim", given.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or [dim]
        is_table = "self" in given and given["self"] is not x
        whole = name in ("slice", "cat") and len(inputs) == 1 and x.shape == y.shape
        return (
            whole
            or (is_table and name == "index_select")
            or (not is_table and dim not in [d % x.dim() for d in dims])
        )
