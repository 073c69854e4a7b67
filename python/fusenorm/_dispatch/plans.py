"""The fast route: record once what a call does, and let the binding replay it.

`_C.replay` finds a call's plan by its signature, and runs no Python on the way. It returns
NotImplemented if there is none, or if something observes operators.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._base import checks
from fusenorm._base.scales import ScaleLayout
from fusenorm._dispatch.record import BROADCAST, PER_ROW, Call, Named, Spec
from fusenorm._torch import internals

Plans = dict[bytes, object]  # None for a signature that has no plan
_MOST_PLANS = 4096
_MOST_DIMENSIONS = 8  # of a view in the core
MOST_STRIDES = 3  # leading ones
_DENSE_COPY = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)


class _Size:
    """Stands for a leading size, and notes the arithmetic done on it."""

    def __init__(self, *expression: object) -> None:
        self.expression = tuple(map(_expression, expression))

    def __add__(self, other: object) -> "_Size":
        return _Size("+", self, other)

    def __sub__(self, other: int) -> "_Size":
        return self + -other

    def __mul__(self, other: object) -> "_Size":
        return _Size("*", self, other)

    def __floordiv__(self, other: int) -> "_Size":
        return _Size("/", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a plan serves every leading size, so it cannot depend on one")

    __radd__, __rmul__ = __add__, __mul__


def _expression(size: object) -> object:
    return size.expression if isinstance(size, _Size) else size


class Recorder:
    """The `Route` that computes nothing. It knows the call's own objects by their identity."""

    def __init__(
        self, arguments: Sequence[object], sizes: Sequence[int], in_operator: bool
    ) -> None:
        self._objects = list(arguments)  # by slot
        self._slots = {id(value): slot for slot, value in enumerate(arguments)}
        self._constants: list[object] = []
        self._sizes = {size: _Size("#", number) for number, size in enumerate(sizes)}
        self._in_operator = in_operator
        self._kernel: str | None = None
        self._fields: dict[str, int] = {}
        self._buffers: list[tuple[object, ...]] = []
        self._before: list[tuple[object, ...]] = []
        self._after: list[tuple[object, ...]] = []

    def compute(self, call: Call, given: Named, for_backward: bool) -> Named:
        """`launch`, below autograd."""
        tensors, roles = call.tensors(), call.roles()
        for name, tensor in (tensors | given).items():
            checks.on_device(name, tensor, call.first().device)
        specs = call.replaced(**{name: self._spec(tensor) for name, tensor in tensors.items()})
        results = specs.results()
        outputs = {}
        for name, result in results.items():
            if name in given:
                outputs[name] = given[name]
                self._expect(given[name], result.layout)
            elif for_backward or name not in call.for_backward:
                outputs[name] = self.empty(result.layout or ScaleLayout(result.shape, result.dtype))
        for name, layout in specs.buffers().items():
            self._expect(tensors[name], layout)
        self._fields = {name: self._slot(getattr(call, name)) for name in call.names}
        self._fields |= {name: self._slot(outputs.get(name)) for name in call.outputs}

        # The kernels take any column stride, but a copy and the fast kernel are quicker.
        copied = [n for n, t in tensors.items() if roles[n] in PER_ROW and _is_strided(t)]
        copied += [
            n for n in call.marked("contiguous") & {*tensors} if not tensors[n].is_contiguous()
        ]
        # They take no address that is not a multiple of the element's size, as a file may give.
        misplaced = {name for name, t in (tensors | given).items() if t.data_ptr() % t.itemsize}
        if not misplaced.isdisjoint([*given, *specs.buffers()]):
            return outputs  # with no kernel, and so by way of `tidy`
        copied = [*dict.fromkeys([*copied, *misplaced])]
        for name in copied:
            self._fields[name] = self._step(self._before, _DENSE_COPY, None, [tensors[name]])
        if given:
            self.then(internals.mark_written, tuple(given.values()))
        # The core sees whether an output overlaps what it is given, which a copy would hide.
        unchecked = given and not self._in_operator and (copied or given.keys() - results.keys())
        if not unchecked and _core_takes(call, given):
            self._kernel = call.name
        return outputs

    def then(self, function: Callable[..., object], *arguments: object) -> None:
        self._step(self._after, function, None, arguments)

    def empty(self, layout: ScaleLayout) -> Any:
        """What stands for a tensor that each replay allocates."""
        stand_in = Spec(layout.shape, layout.dtype)
        self._add_buffer(self._add(stand_in, None), layout.dtype, layout)
        return stand_in

    def plan(
        self, result: object, explain: Callable[..., object] | None, label: str | None
    ) -> object:
        if self._kernel is None:
            return None
        last = self._slot(result)
        parts = self._constants, self._fields.items(), self._before, self._buffers, self._after
        return _C.plan(self._kernel, *map(tuple, parts), last, explain, label or self._kernel)

    def _spec(self, tensor: Tensor) -> Spec:
        leading = [self._sizes.get(size, size) for size in tensor.shape[:-1]]
        return Spec((*leading, *tensor.shape[-1:]), tensor.dtype)

    def _expect(self, tensor: Tensor, layout: ScaleLayout | None) -> None:
        if layout is not None:
            self._add_buffer(self._slot(tensor), None, layout)

    def _add_buffer(self, slot: int, dtype: torch.dtype | None, layout: ScaleLayout) -> None:
        shape, pitch = tuple(map(_expression, layout.shape)), _expression(layout.pitch)
        self._buffers.append((slot, dtype, layout.dtype.itemsize, shape, pitch))

    def _add(self, value: object, constant: object) -> int:
        self._slots[id(value)] = len(self._objects)
        self._objects.append(value)
        self._constants.append(constant)
        return len(self._objects) - 1

    def _step(
        self,
        steps: list[tuple[object, ...]],
        function: object,
        names: object,
        values: Iterable[object],
    ) -> int:
        slots = tuple(map(self._slot, values))
        steps.append((self._add(object(), None), function, names, slots))
        return len(self._objects) - 1

    def _slot(self, value: object) -> int:
        if id(value) in self._slots:
            return self._slots[id(value)]
        if type(value) is tuple:
            return self._step(self._after, None, None, value)
        if isinstance(value, tuple):  # a named one
            return self._step(self._after, type(value), None, value)
        if (names := internals.RECORDS.get(type(value))) is not None:
            return self._step(self._after, type(value), names, [getattr(value, n) for n in names])
        if isinstance(value, Tensor):
            raise AssertionError("a plan would keep a tensor that was computed outside its route")
        return self._add(value, value)


def _is_strided(rows: Tensor) -> bool:
    return not rows.is_contiguous() and rows.stride(-1) != 1


def _core_takes(call: Call, given: Named) -> bool:
    """Whatever the sizes and strides that this signature may come with."""
    rank = call.first().dim()
    tensors = [*call.tensors().values(), *given.values()]
    merge = {*call.roles().values()}.isdisjoint(BROADCAST) and all(
        t.is_contiguous() for t in tensors
    )
    return rank - 1 <= MOST_STRIDES or (merge and rank <= _MOST_DIMENSIONS)


def learn(
    plans: Plans,
    record: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    explain: Callable[..., object] | None = None,
    in_operator: bool = False,
    label: str | None = None,
) -> bool:
    """Keep the plan of `record(recorder, *args, **kwargs)`. False if there is nothing new.

    A profiler shows each replay under `label`, or else under its kernel's name.
    """

    def distinct(value: object) -> object:
        return value * 1.0 if isinstance(value, float) else value

    args, kwargs = tuple(map(distinct, args)), {k: distinct(v) for k, v in kwargs.items()}
    signature = _C.signature(args, kwargs, in_operator)
    if signature is None or signature[0] in plans:
        return False
    recorder = Recorder(*signature[1:], in_operator)
    plan = recorder.plan(record(recorder, *args, **kwargs), explain, label)
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[signature[0]] = plan
    return True
