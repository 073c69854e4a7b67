"""A copy of a patched module that shares its weights, and that no later change of it reaches."""

from collections import OrderedDict
from collections.abc import Callable
from types import MethodType

from torch import Tensor
from torch.nn import Module

from fusenorm._patch.runtime.state import MARK, Installed, record_of

_CONTAINERS = (list, dict, set, OrderedDict)


def as_it_stands(module: Module, weight: Callable[[Tensor], Tensor]) -> Module:
    """`weight` gives what stands for each parameter."""
    made = object.__new__(type(module))
    fields, record = vars(made), record_of(module)
    for name, value in vars(module).items():
        if type(value) in _CONTAINERS:
            value = value.copy()
        elif type(value) is MethodType and value.__self__ is module:
            value = MethodType(value.__func__, made)
        fields[name] = value
    fields["_parameters"] = {
        n: p if p is None else weight(p) for n, p in module._parameters.items()
    }
    children = module._modules.items()
    fields["_modules"] = {n: c if c is None else as_it_stands(c, weight) for n, c in children}
    if record is not None and record.patch is not None:
        fields[MARK] = Installed(made, record.finding, record.settings)
        fields[MARK].tally = record.tally
        fields["forward"] = MethodType(record.patch.forward, fields[MARK])
    return made
