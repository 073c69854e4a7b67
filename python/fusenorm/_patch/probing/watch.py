"""Runs a piece of a model, and shows that it does nothing but what a fusion would do in its place.

Equal values on a few inputs prove little. So a probe also knows each operator that ran, each
question that the code asked of its tensors, and, through purity.py, each function that it called.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.probing import samples
from fusenorm._patch.probing.code import summary
from fusenorm._patch.probing.facts import Facts
from fusenorm._patch.probing.purity import Purity, Stopped, is_inspected
from fusenorm._patch.probing.sizes import Size
from fusenorm._torch import probing as private
from fusenorm._torch.probing import memory_of

_Result = TypeVar("_Result")

# Every fusion's code may use these operators: views, copies, casts and plain arithmetic.
_ALWAYS = """
    view _unsafe_view view_as_complex view_as_real alias expand permute transpose t squeeze
    unsqueeze slice select split split_with_sizes unbind cat stack repeat flip
    clone copy _to_copy lift_fresh empty empty_like zeros zeros_like ones ones_like scalar_tensor
    detach promote_types add sub rsub mul div neg pow addcmul
"""
CLAMPS = "clamp clamp_min clamp_max"
# What the code may ask of a tensor. Each dtype and each rank is probed by itself.
_QUESTIONS = re.compile("dtype|ndim|dim|ndimension|is_floating_point|is_complex|device|__iter__")
_EFFECTS = re.compile(r"(register|retain|requires)_.*|backward|apply_|map_|data|detach_?|__len__")
_WIDE = (torch.float32, torch.complex64)
_DEVICES = {"cpu", "cuda", "meta", "mps", "xpu", "npu", "hpu", "xla"}
_CUTS = "it cuts a tensor at a place that only larger inputs reach"


class Probe:
    """The runs of one piece of code. A run that fails rules out only what it was to show.

    Attributes:
        numbers: The operators' scalar arguments and the widths of their inputs, among which are an
            eps or a group's size.
        bounds: Those of its clamps, all of which the fusion must have too.
        pins_width: Whether a branch depended on a width, so that only the probed one is covered.
        wrote: Whether it wrote to an argument.
        reason: Why the latest run that was stopped was.
    """

    def __init__(self, operators: str, widths: int = 1) -> None:
        """`widths` is how many of a tensor's last dimensions the fusion works along."""
        self.numbers: dict[float, None] = {}
        self.bounds: set[float] = set()
        self.pins_width = self.wrote = False
        self.reason: str | None = None
        self.operators, self.widths = {*_ALWAYS.split(), *operators.split()}, widths
        self.purity = Purity(self.stop)
        self._stopped = False

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A module among the arguments must be a twin. Raises Mismatch for anything impure."""
        questions = _Questions(self)
        call = functools.partial(function, *args, **kwargs)
        result = self._watched(call, [*args, *kwargs.values()], questions)
        codes = [c for c, home in self.purity.codes.items() if not self._sets_autocast(c, home)]
        strings = {text for code in codes for text in summary(code).strings}
        if questions.of_device and strings & _DEVICES:
            self.reason = "it may branch on the device"
            raise Mismatch(self.reason)
        return result

    def _sets_autocast(self, code: CodeType, home: dict[str, object]) -> bool:
        """Such code of transformers' reads the device only to name one that has an autocast."""
        names_one = self.purity.asks_about_autocast and "mps" in summary(code).strings
        is_theirs = str(home.get("__name__")).startswith("transformers.")
        return is_theirs and (names_one or code.co_name == "maybe_autocast")

    def has_gradients_of(
        self,
        ours: Callable[..., Any],
        function: Callable[..., Any],
        *args: Any,
    ) -> bool:
        """Whether both give the same gradients to the float32 arguments and a twin's weights.

        That shows a `detach`, or an autograd function of the model's, whose code is watched too.
        """
        leaves = [t.requires_grad_() for t in tensors_in(args) if t.dtype in _WIDE]
        found = []
        with torch.enable_grad(), contextlib.suppress(Mismatch):
            for is_ours in (False, True):
                given = [a.clone() if isinstance(a, Tensor) else a for a in args]
                outputs = list(
                    tensors_in([ours(*given) if is_ours else self.run(function, *given)])
                )
                if not all(y.requires_grad for y in outputs):
                    break
                totals = [y.mul(samples.random("dy", y.shape) + 0.5).sum() for y in outputs]
                call = functools.partial(torch.autograd.grad, totals, leaves, allow_unused=True)
                found.append(call() if is_ours else self._watched(call, [], None))
        for leaf in leaves:
            leaf.requires_grad_(False)
        if len(found) == 2 and samples.agree(found[1], found[0], within=1e-3):
            return True
        self.reason = self.reason or "its gradients are not those of its values"
        return False

    def facts(
        self,
        module: Module | None,
        function: object = None,
        own: Callable[..., object] | None = None,
    ) -> Facts:
        """Of all the runs so far, for the real module.

        `function` is what ran, if it has a closure. `own` is one of ours that read the module.
        """
        ours: dict[CodeType, dict[str, object]] = {} if own is None else {own.__code__: {}}
        return Facts(self.purity.codes | ours, module, function)

    def note_facts(self, draft: Draft, module: Module | None, function: object = None) -> Facts:
        """The same, as part of a draft's verdict. If they cannot be listed, it is not shared."""
        draft.facts.append(lambda _: False)
        draft.facts[-1] = (facts := self.facts(module, function)).hold
        return facts

    def stop(self, reason: str) -> NoReturn:
        self.reason, self._stopped = reason, True
        raise Stopped

    def _watched(
        self, call: Callable[[], _Result], given: Sequence[object], questions: "_Questions | None"
    ) -> _Result:
        """Without `questions` it is a backward pass.

        This is no context manager, since from Python 3.12 on one that raises an exception of its
        own leaves a cycle of frames, which would hold the model.
        """
        self._stopped, self.purity.depth, self.purity.paused = False, 0, False
        operators = _Operators(self, given, backward=questions is None)
        with contextlib.suppress(Stopped, Exception):  # someone else's code, on inputs new to it
            with private.dispatching_to(operators), questions or contextlib.nullcontext():
                sys.setprofile(self.purity)
                try:
                    result = call()
                finally:
                    sys.setprofile(None)
            if not self._stopped:
                return result
        failed = "it does not run on a probe's small inputs on the CPU"
        raise Mismatch(self.reason if self._stopped else failed)


class _Operators(private.DispatchMode):
    def __init__(self, probe: Probe, arguments: Sequence[object], backward: bool) -> None:
        super().__init__()
        self._probe, self._backward = probe, backward
        self._given = {memory_of(tensor): tensor for tensor in tensors_in(arguments)}
        self._arguments = {memory_of(a) for a in arguments if isinstance(a, Tensor)}
        self._made: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In backward, only an autograd function's own code needs watching.
        if not self._backward or self._probe.purity.depth:
            self._check(func, [*args, *kwargs.values()])
        result = func(*args, **kwargs)
        self._made |= {memory_of(tensor): tensor for tensor in tensors_in([result])}
        return result

    def _check(self, func: Any, values: list[Any]) -> None:
        probe, name = self._probe, func.overloadpacket.__name__.rstrip("_")
        if name not in probe.operators or func.namespace != "aten":
            probe.stop(f"it runs {func.namespace}.{name}")
        if "out" in func.__name__.partition(".")[2]:
            probe.stop("it writes to an `out=`")
        tensors = list(tensors_in(values))
        known = self._given.keys() | self._made.keys()
        if name != "lift_fresh" and not (self._backward or known >= {*map(memory_of, tensors)}):
            probe.stop("it reads a tensor that is neither an input nor a parameter of its own")
        if private.writes(func) and (written := memory_of(tensors[0])) in self._given:
            if written not in self._arguments:
                probe.stop("it writes to its own state")
            probe.wrote = True
        scalars = [value for value in values if type(value) in (int, float)]
        probe.numbers |= dict.fromkeys([*scalars, *(t.shape[-1] for t in tensors if t.dim())])
        if name in CLAMPS.split():
            probe.bounds.update(scalars if len(tensors) == 1 else [float("nan")])
        if name == "split" and values[1] > tensors[0].shape[[*values, 0][2]]:
            probe.stop(_CUTS)


class _Questions(TorchFunctionMode):
    """Hands out sizes that tell of a branch, and refuses questions that no probe could vary."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe, self.of_device = probe, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        probe, name = self._probe, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        asked = is_inspected(sys._getframe(1))
        if _EFFECTS.fullmatch(name) and (asked or name != "requires_grad"):
            probe.stop(f"it uses a tensor's `{name}`")
        paused, probe.purity.paused = probe.purity.paused, True
        try:
            if name in ("__getitem__", "__setitem__") and _reaches_past(args[0].shape, args[1]):
                probe.stop(_CUTS)
            result = func(*args, **(kwargs or {}))
        finally:
            probe.purity.paused = paused
        if not asked or result is None or any(True for _ in tensors_in([result])):
            return result
        self.of_device |= name == "device"
        if name in ("shape", "size", "numel"):
            return self._sizes(name, args[0], [*args[1:], *(kwargs or {}).values()])
        if not (_QUESTIONS.fullmatch(name) or isinstance(result, torch.dtype)):
            probe.stop(f"it asks a tensor for `{name}`")
        return result

    def _sizes(self, name: str, tensor: Tensor, dims: list[int]) -> object:
        first = tensor.dim() - self._probe.widths
        if name == "numel":
            return Size(tensor.numel(), first <= 0, self._decides)
        sizes = [Size(n, dim >= first, self._decides) for dim, n in enumerate(tensor.shape)]
        return sizes[dims[0]] if dims else torch.Size(sizes)

    def _decides(self, is_width: bool) -> None:
        if self._probe.purity.paused:
            return
        if not is_width:
            self._probe.stop("it branches on a size")
        self._probe.pins_width = True


def _reaches_past(shape: torch.Size, index: object) -> bool:
    """PyTorch runs no operator for a slice that takes all there is."""
    parts = [part for part in (index if isinstance(index, tuple) else [index]) if part is not None]
    dots = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
    pairs = (
        *zip(parts[:dots], shape, strict=False),
        *zip(parts[:dots:-1], shape[::-1], strict=False),
    )
    bounds = [(n, size) for p, size in pairs if isinstance(p, slice) for n in (p.start, p.stop)]
    return any(isinstance(n, int) and abs(n) > size for n, size in bounds)


def tensors_in(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Module):
            for part in value.modules():
                yield from tensors_in([*part._parameters.values(), *vars(part).values()])
        elif isinstance(value, (tuple, list)):
            yield from tensors_in([item for item in value if isinstance(item, Tensor)])
