"""Autograd. Every route computes its outputs first and attaches them here, so all save alike."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusenorm import _C
from fusenorm._dispatch.plans import Plans
from fusenorm._dispatch.record import Call, Named, Route
from fusenorm._torch import internals
from fusenorm._torch.internals import is_dynamo_compiling


def wanted_by(call: Call) -> Named:
    """The fields that need a gradient now."""
    if not internals.records_gradients():
        return {}
    constant = call.marked("constant")
    return {n: t for n, t in call.tensors().items() if t.requires_grad and n not in constant}


class Tape:
    """What a backward pass knows of its call, but for the tensors and floats, which vary."""

    def __init__(self, call: Call, outputs: Named, run: Callable[..., object]) -> None:
        """`run(plans, function, arguments)` calls the function with a route."""
        self.run = run
        self.plans: Plans = {}
        self.kind = type(call)
        self.wanted = {name: tensor.dtype for name, tensor in wanted_by(call).items()}
        self.outputs = [name for name, result in call.results().items() if result.differentiable]
        present = call.tensors() | outputs
        self.kept = [name for name in (*call.kept(), "numbers") if name in present]
        # The places of those that may have been made in inference mode.
        self.constants = [
            place for place, n in enumerate(self.kept) if n not in outputs and n not in self.wanted
        ]
        self.floats = [name for name in call.floats if getattr(call, name) is not None]
        self.options = {
            p.name: None if p.kind is Tensor else getattr(call, p.name) for p in call.parameters
        }

    def attachment(self, call: Call, outputs: Named) -> tuple[Any, ...]:
        """The function that gives the outputs their history, and its arguments."""
        present = call.tensors() | outputs
        carried = (
            self,
            tuple([present[name] for name in self.kept]),
            tuple([getattr(call, name) for name in self.floats]),
            tuple([outputs[name] for name in self.outputs]),
        )
        return _function(call.name).apply, *[present[name] for name in self.wanted], carried

    def pull_back(self, route: Route, *arguments: Any) -> tuple[Tensor | None, ...]:
        names = self.kept + self.floats
        known = dict(zip(names, arguments, strict=False))
        gradients = zip(self.outputs, arguments[len(names) :], strict=True)
        incoming = {name: gradient for name, gradient in gradients if gradient is not None}
        call = self.kind(**{name: known.get(name, value) for name, value in self.options.items()})
        found = call.backward(route, known, incoming, self.wanted) if incoming else {}
        return *[found.get(name) for name in self.wanted], None


def _forward(ctx: Any, *inputs: Any) -> object:
    tape, kept, ctx.floats, outputs = inputs[-1]
    ctx.tape = tape
    for place in tape.constants:
        if kept[place].is_inference():
            kept = internals.savable(kept)
    ctx.save_for_backward(*kept)
    ctx.set_materialize_grads(False)
    return outputs


def _backward(ctx: Any, *gradients: Tensor | None) -> object:
    tape, arguments = ctx.tape, ctx.saved_tensors + ctx.floats + gradients
    if not is_dynamo_compiling():  # with compiled autograd, this too is traced
        found = _C.replay(tape.plans, arguments, None)
        if found is not NotImplemented:
            return found
    return tape.run(tape.plans, tape.pull_back, arguments)


@functools.cache
def _function(kernel: str) -> Any:
    """One for each kernel, so that graphs and profiles show its name."""
    members = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    name = "Fused" + kernel.title().replace("_", "")
    return type(name, (internals.SingleLevelFunction,), members)
