"""The three ways to compute a checked call: a plan, the registered operator, and the formula.

Plain eager tensors take a plan. Tracers, modes, subclasses and transforms need the operator, which
costs several times as much host time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._base.scales import ScaleLayout
from fusenorm._dispatch import numbers, sharding
from fusenorm._dispatch.plans import Plans, Recorder, learn
from fusenorm._dispatch.record import Call, Named, Result
from fusenorm._dispatch.tape import Tape, wanted_by
from fusenorm._torch import internals, names

_Result = TypeVar("_Result")


class _Planning:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.then = recorder.then

    def launch(self, call: Call, given: Named) -> Named:
        trains = is_differentiated(call)
        outputs = self._recorder.compute(call, given, for_backward=trains)
        if trains:
            self.then(*Tape(call, outputs, run).attachment(call, outputs))
        return outputs


class _AtOnce:
    def then(self, function: Callable[..., object], *arguments: object) -> None:
        function(*arguments)


class ByFormula(_AtOnce):
    def __init__(self, formula: Callable[[Call], Named] | None = None) -> None:
        self._formula = formula
        self.backend = "native" if formula is None else "torch_compile"

    def launch(self, call: Call, given: Named) -> Named:
        computed = call.formula() if self._formula is None else self._formula(call)
        results = call.results()
        outputs = {
            name: finished(computed[name], results[name]) for name in results if name in computed
        }
        return outputs | fill(given, outputs, results)


class ByOperator(_AtOnce):
    def launch(self, call: Call, given: Named) -> Named:
        if not given and _is_unseen(call):
            return _past_dispatcher(call)
        sharding.register_if_needed()
        results = call.results()
        fields = {name: getattr(call, name) for name in call.names}
        if internals.is_dynamo_compiling() and not internals.is_dtensor(call.first()):
            fields.update(numbers.gathered(call))
        given = {name: tensor for name, tensor in given.items() if name in results}
        if given and call.writable and _can_write(call.first(), given):
            for name in call.writable:
                new = name in results and name not in given
                fields[name] = results[name].empty(call.first()) if new else given.get(name)
            call.operator_into(*[fields[name] for name in call.into_names])
            return {name: fields[name] for name in call.writable if name in results}
        outputs = call.named(call.operator(*fields.values()))
        return outputs | fill(given, outputs, results)


def _is_unseen(call: Call) -> bool:
    return not internals.is_observed() and all(map(_C.is_plain, call.tensors().values()))


def _past_dispatcher(call: Call) -> Named:
    """What the operator does, for a composed call or its parts, without entering Python twice."""
    with internals.below_autograd():
        outputs = call.named(call.body(*[getattr(call, name) for name in call.names]))
    attach_history(call, outputs)
    return outputs


def attach_history(call: Call, outputs: Named) -> None:
    if is_differentiated(call):
        attach, *arguments = Tape(call, outputs, _run_unplanned).attachment(call, outputs)
        with internals.single_level():
            attach(*arguments)


def _run_unplanned(
    _: Plans, function: Callable[..., object], arguments: tuple[object, ...]
) -> object:
    """An operator's tape serves one call, so a plan would never be replayed."""
    return function(ByOperator(), *arguments)


def _can_write(x: Tensor, given: Named) -> bool:
    """Transforms, DTensor and negated views have no rules for operators that write."""
    if internals.is_transformed() or internals.is_dtensor(x):
        return False
    return internals.is_dynamo_compiling() or not any(t.is_neg() for t in given.values())


def is_differentiated(call: Call) -> bool:
    return bool(wanted_by(call)) and any(r.differentiable for r in call.results().values())


def finished(tensor: Tensor, result: Result) -> Tensor:
    """A formula's output, as the kernel would have made it."""
    return tensor if result.layout else tensor.to(result.dtype).contiguous()


def fill(given: Named, outputs: Named, results: dict[str, Result]) -> Named:
    """Copy the outputs to the caller's tensors, with the scales' padding where that has room."""
    filled = {name: target for name, target in given.items() if name in outputs}
    for name, target in filled.items():
        layout, source = results[name].layout, outputs[name]
        if layout is not None and _has_padding(layout, target):
            layout.buffer_of(target).copy_(layout.buffer_of(source))
        elif target.dtype == torch.float4_e2m1fn_x2:  # which has no copy
            target.view(torch.uint8).copy_(source.view(torch.uint8))
        else:
            target.copy_(source)
    return filled


def _has_padding(layout: ScaleLayout, scale: Tensor) -> bool:
    if internals.is_transformed() or internals.is_dtensor(scale):
        return False
    return not internals.is_plain(scale) or layout.holds(scale)


def by_plan(
    plans: Plans,
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    explain: Callable[..., object] | None = None,
    label: str | None = None,
) -> Any:
    """`function(route, *args, **kwargs)`, or NotImplemented for a call that no plan can serve."""
    if internals.is_observed():
        return NotImplemented

    def record(recorder: Recorder, /, *args: object, **kwargs: object) -> object:
        return function(_Planning(recorder), *args, **kwargs)

    learn(plans, record, args, kwargs, explain, label=label)
    return _C.replay(plans, args, kwargs)


def run(plans: Plans, function: Callable[..., object], args: tuple[object, ...]) -> Any:
    """`function(route, *args)` on the kernels."""
    result = by_plan(plans, function, args, {})
    return function(ByOperator(), *args) if result is NotImplemented else result


def planned(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """For a function that takes a route first, and is no operation with back ends."""
    plans: Plans = {}
    if names.lacking:
        return functools.partial(function, ByFormula())
    return lambda *args: run(plans, function, args)
