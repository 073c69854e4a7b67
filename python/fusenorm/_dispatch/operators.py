"""Makes registered operators, in `torch.ops.fusenorm`, of a kernel's record."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from fusenorm import _C
from fusenorm._base.scales import ScaleLayout
from fusenorm._dispatch import batching, numbers, routes, sharding, tidy
from fusenorm._dispatch.plans import Plans, Recorder, learn
from fusenorm._dispatch.record import Call, Named, Parameter, Returned, parameters_of
from fusenorm._torch import internals

_Record = TypeVar("_Record", bound=type[Call])
_Function = Callable[..., Any]

_LIBRARY = torch.library.Library("fusenorm", "DEF")
_TYPES = {Tensor: "Tensor", int: "int", float: "float", bool: "bool", torch.dtype: "ScalarType"}
# Operators cannot return None. No real output is boolean, so an empty one stands for it.
_PLACEHOLDER = ScaleLayout((0,), torch.bool)


def define(schema: str, real: _Function, fake: _Function) -> internals.Operator:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, real, device)
    torch.library.register_fake(f"fusenorm::{name}", fake, lib=_LIBRARY)
    operator: internals.Operator = getattr(torch.ops.fusenorm, name).default
    return operator


@dataclass_transform(kw_only_default=True)
def fields(record: _Record) -> _Record:
    """Declare a `Call` that has no operator."""
    dataclasses.dataclass(record, kw_only=True, eq=False, repr=False)
    record.parameters = parameters_of(record)
    record.names = tuple(parameter.name for parameter in record.parameters)
    record.all_names = tuple(field.name for field in dataclasses.fields(record))  # type: ignore[arg-type]
    record.tensor_names = tuple(p.name for p in record.parameters if p.kind is Tensor)
    record.floats = tuple(p.name for p in record.parameters if p.kind is float)
    return record


def runner(record: type[Call]) -> _Function:
    """For a kernel that only operators' bodies run. It takes the fields, then the outputs."""
    return _Operator(record, (*record.names, *record.writable)).real


@dataclass_transform(kw_only_default=True)
def kernel(record: _Record) -> _Record:
    """Declare a `Call`. A `Binding` of its name, in src/ops, runs it."""
    fields(record)
    declared = [_declaration(parameter) for parameter in record.parameters]

    returns = ", ".join(f"Tensor {name}" for name in record.outputs)
    operator = _Operator(record, record.names)
    schema = f"{record.name}({', '.join(declared)}) -> ({returns})"
    record.operator, record.body = define(schema, operator.real, operator.fake), operator.real
    _LIBRARY.impl(record.operator, operator.autograd, "Autograd", with_keyset=True)
    torch.library.register_vmap(
        record.operator, functools.partial(batching.rule, record), lib=_LIBRARY
    )
    sharding.enrol(record)

    if record.writable:
        cut = sum("added" not in parameter.marks for parameter in record.parameters)
        record.into_names = (*record.names[:cut], *record.writable, *record.names[cut:])
        declared[cut:cut] = [f"Tensor({chr(97 + i)}!)? {n}" for i, n in enumerate(record.writable)]
        schema = f"{record.name}_into({', '.join(declared)}) -> ()"
        real = _Operator(record, record.into_names).real_into
        record.operator_into = define(schema, real, lambda *_: None)
    return record


def _declaration(parameter: Parameter) -> str:
    default = f"={parameter.default}" if "added" in parameter.marks else ""
    return f"{_TYPES[parameter.kind]}{'?' * parameter.optional} {parameter.name}{default}"


class _Operator:
    """An operator's implementations. PyTorch leaves out trailing arguments that are defaults."""

    def __init__(self, record: type[Call], names: tuple[str, ...]) -> None:
        self._record = record
        self._names = names
        self._writes = names != record.names
        self._numbers = names.index("numbers") if "numbers" in names else len(names)
        self._plans: Plans = {}

    def real(self, *values: Any) -> Any:
        if len(values) > self._numbers and values[self._numbers] is not None:
            values = numbers.resolved(values, self._numbers)
        if self._record.composed:
            with torch.no_grad(), internals.without_autocast():
                outputs = self._unpack(values)[0].compute()
            return self._pack(outputs, lambda: _PLACEHOLDER.empty(values[0]))
        result = _C.replay_in_operator(self._plans, values, None)
        if result is NotImplemented and learn(
            self._plans, self._plan, values, {}, in_operator=True
        ):
            result = _C.replay_in_operator(self._plans, values, None)
        if result is not NotImplemented:
            return result
        call, given = self._unpack(values)
        outputs = tidy.launch(call)
        routes.fill(given, outputs, call.results())
        return self._pack(outputs, lambda: _PLACEHOLDER.empty(values[0]))

    def real_into(self, *values: object) -> None:
        if internals.in_forward_mode():
            raise NotImplementedError(f"{self._record.name}_into has no forward-mode derivative")
        self.real(*values)

    def fake(self, *values: Any) -> object:
        results = self._unpack(values)[0].results()
        outputs = {name: result.empty(values[0]) for name, result in results.items()}
        return self._pack(outputs, lambda: _PLACEHOLDER.empty(values[0]))

    def autograd(self, keys: torch.DispatchKeySet, *values: Any) -> object:
        below = internals.keys_below_autograd(keys)
        forward_mode = internals.in_forward_mode()
        # Compiled graphs come this way, and need not pass through the dispatcher a second time.
        if not (torch.is_grad_enabled() or forward_mode) and below.highestPriorityTypeId() in _REAL:
            return self.real(*values)
        with internals.below_autograd():
            returned = self._record.operator.redispatch(below, *values)
        call = self._unpack(values)[0]
        outputs = call.named(returned)
        if forward_mode:  # the formula carries the tangents
            results = {name: r for name, r in call.results().items() if r.differentiable}
            computed = call.formula() if results else {}
            outputs |= {name: routes.finished(computed[name], r) for name, r in results.items()}
            return self._pack(outputs, lambda: _PLACEHOLDER.empty(values[0]))
        routes.attach_history(call, outputs)
        return returned

    def _unpack(self, values: Sequence[Any]) -> tuple[Call, Named]:
        fields = dict(zip(self._names, values, strict=False))
        given = {name: fields.pop(name) for name in self._record.writable if self._writes}
        return self._record(**fields), {n: t for n, t in given.items() if t is not None}

    def _pack(self, outputs: Named, placeholder: Callable[[], Tensor]) -> Returned | None:
        if self._writes:
            return None
        packed = [outputs[n] if n in outputs else placeholder() for n in self._record.outputs]
        return tuple(packed) if len(packed) > 1 else packed[0]

    def _plan(self, recorder: Recorder, *values: object) -> object:
        outputs = recorder.compute(*self._unpack(values), for_backward=not self._writes)
        return self._pack(outputs, lambda: recorder.empty(_PLACEHOLDER))


_REAL = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
