"""One C++ entry point, with the routes that lead to it.

Plain eager tensors call the binding directly, under an `autograd.Function` if need be. Everything
else (tracers, modes, subclasses, transforms) goes through a registered operator, which costs
several times as much host time.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from fusenorm import _C, _torch
from fusenorm._kernels import batching, library, sharding
from fusenorm._kernels.results import (
    PER_ROW,
    Result,
    Role,
    Tensors,
    with_placeholders,
    without_placeholders,
)

Arguments = TypeVar("Arguments")


class Kernel(abc.ABC, Generic[Arguments]):
    """Calls take the operator's arguments in order, and give None for an output not asked for."""

    name: ClassVar[str]
    # The first argument holds rows. The first that is no tensor must be an int: DTensor caches
    # what a call returns by the arguments from there on.
    parameters: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]]
    # The leading outputs that the caller may bring, through the operator `<name>_into`.
    writable: ClassVar[int] = 0
    # The trailing outputs that only the backward pass reads.
    for_backward: ClassVar[int] = 0
    # The trailing dimensions of a tensor of rows that must stay apart when the others are merged.
    token_rank: ClassVar[int] = 1

    def __init__(self) -> None:
        self.operator = self._define()
        self.operator_into: Any = self._define_into() if self.writable else None
        self.training_shortcut = _under_autograd(self, self.shortcut)
        self._train = _under_autograd(self, self.compute)
        self._transformable_function = _function(
            self,
            forward=staticmethod(self.operate),
            setup_context=staticmethod(self.setup_context),
            generate_vmap_rule=True,
        )
        sharding.enrol(self)

    @abc.abstractmethod
    def unpack(self, values: Sequence[Any]) -> Arguments:
        """Give names to the operator's arguments."""

    @abc.abstractmethod
    def roles(self, arguments: Arguments) -> tuple[Role, ...]:
        """Of the leading arguments. Any later tensor is shared by all rows."""

    @abc.abstractmethod
    def results(self, arguments: Arguments) -> tuple[Result | None, ...]:
        """Describe each output, using only the arguments' shapes and dtypes."""

    @abc.abstractmethod
    def launch(self, arguments: Arguments, outputs: Tensors) -> None:
        """Call the binding."""

    def shortcut(self, values: Sequence[Any], for_backward: bool) -> Tensors | None:
        """`compute` for the usual arguments, with less Python. For others, None or an error."""
        return None

    def save(self, ctx: Any, values: Sequence[Any], outputs: Tensors) -> None:
        """Keep what `backward` needs. A kernel with no differentiable result has neither."""

    def backward(self, ctx: Any, gradients: Tensors) -> Tensors:
        """The gradients of the leading arguments."""
        raise NotImplementedError

    def __call__(self, *values: Any) -> Tensors:
        if not _is_direct(values):
            return self._call_operator(values)
        if _torch.needs_gradient(value for value in values if isinstance(value, Tensor)):
            return self._train(*values)
        return self.compute(values, for_backward=False)

    def into(self, values: Sequence[Any], given: Tensors) -> Tensors:
        """The writable outputs, in the given tensors where there are any. For inference only."""
        if all(tensor is None for tensor in given):
            return self(*values)[: self.writable]
        direct = _is_direct((*values, *given))
        if not direct and not _can_mutate(values[0]):
            pairs = zip(given, self(*values), strict=False)
            return tuple(
                new if old is None or new is None else old.copy_(new) for old, new in pairs
            )
        results = zip(given, self.results(self.unpack(values)), strict=False)
        outputs = tuple(
            result.empty(values[0]) if tensor is None and result else tensor
            for tensor, result in results
        )
        (self._compute_into if direct else self.operator_into)(*values, *outputs)
        return outputs

    def compute(self, values: Sequence[Any], for_backward: bool = True) -> Tensors:
        """The outputs, on real tensors and below autograd."""
        try:
            if outputs := self.shortcut(values, for_backward):
                return outputs
        except (ValueError, RuntimeError, BufferError):
            pass  # nothing was written, and the way below copes or explains
        count = len(self.outputs) - (0 if for_backward else self.for_backward)
        outputs = self._allocate(values, count)
        self._run(values, outputs)
        return outputs

    def _allocate(self, values: Sequence[Any], count: int) -> Tensors:
        results = self.results(self.unpack(values))
        return tuple(
            result.empty(values[0]) if result and index < count else None
            for index, result in enumerate(results)
        )

    def _compute_into(self, *values: Any) -> None:
        given = values[-self.writable :]
        self._run(values[: -self.writable], given + (None,) * (len(self.outputs) - len(given)))
        _torch.mark_written(given)

    def _run(self, values: Sequence[Any], outputs: Tensors) -> None:
        values = list(values)
        roles = enumerate(self.roles(self.unpack(values)))
        rows = {
            index: role for index, role in roles if role in PER_ROW and values[index] is not None
        }
        for index in rows:
            # The kernels take any column stride, but a copy and the fast kernel are quicker.
            if values[index].stride(-1) != 1:
                values[index] = values[index].contiguous()
        try:
            self.launch(self.unpack(values), outputs)
        except _C.TooManyStrides:
            for index, role in rows.items():
                kept = self.token_rank if role is Role.ROWS else 1
                values[index] = values[index].flatten(0, -1 - kept)
            self._run_flattened(values, outputs)

    def _run_flattened(self, values: Sequence[Any], outputs: Tensors) -> None:
        arguments = self.unpack(values)
        flat = tuple(
            result.empty(output)
            if output is not None and result and result.role is Role.ROWS
            else output
            for output, result in zip(outputs, self.results(arguments), strict=True)
        )
        self.launch(arguments, flat)
        for output, computed in zip(outputs, flat, strict=True):
            if output is not None and computed is not None and computed is not output:
                output.copy_(computed.view(output.shape))

    def _call_operator(self, values: Sequence[Any]) -> Tensors:
        sharding.register_if_needed()
        # torch.func.grad does not accept the autograd formula that an operator carries.
        if _torch.is_transformed():
            return without_placeholders(self._transformable_function.apply(*values))
        return without_placeholders(self.operate(*values))

    def operate(self, *values: Any) -> tuple[Tensor, ...]:
        """The operator's outputs, placeholders included, in a tuple even if there is one."""
        return _as_tuple(self.operator(*values))

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        output = _as_tuple(output)
        results = self.results(self.unpack(inputs))
        constant = [
            tensor
            for tensor, result in zip(output, results, strict=True)
            if tensor is not None and not (result and result.differentiable)
        ]
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        self.save(ctx, inputs, without_placeholders(output))

    def differentiate(self, ctx: Any, *gradients: Tensor | None) -> Tensors:
        leading = self.backward(ctx, without_placeholders(gradients))
        return leading + (None,) * (len(ctx.needs_input_grad) - len(leading))

    def _define(self) -> Any:
        count = len(self.outputs)
        returns = ", ".join(f"Tensor {name}" for name in self.outputs)

        def packing(make: Callable[[Sequence[Any]], Tensors]) -> library.Function:
            def function(*values: Any) -> Any:
                tensors = with_placeholders(make(values), values[0])
                return tensors if count > 1 else tensors[0]

            return function

        real, fake = packing(self.compute), packing(functools.partial(self._allocate, count=count))
        operator = library.define_operator(
            f"{self.name}({self.parameters}) -> ({returns})", real, fake
        )
        library.register_autograd(operator, real, self.differentiate, self.setup_context)
        library.register_vmap(operator, functools.partial(batching.rule, self))
        return operator

    def _define_into(self) -> Any:
        names = zip("abcdefgh", self.outputs[: self.writable], strict=False)
        written = ", ".join(f"Tensor({alias}!)? {name}" for alias, name in names)
        schema = f"{self.name}_into({self.parameters}, {written}) -> ()"
        return library.define_operator(schema, self._compute_into, lambda *_: None)


def _as_tuple(output: Any) -> tuple[Tensor, ...]:
    return (output,) if isinstance(output, Tensor) else tuple(output)


def _is_direct(values: Sequence[Any]) -> bool:
    return not _torch.is_observed() and all(
        _torch.is_plain(value) for value in values if isinstance(value, Tensor)
    )


def _can_mutate(x: Tensor) -> bool:
    """vmap and DTensor have no rules for operators that write to their arguments."""
    return not (_torch.is_transformed() or _torch.is_dtensor(x))


def _function(kernel: Kernel[Any], **members: Any) -> Any:
    name = "Fused" + kernel.name.title().replace("_", "")
    members["backward"] = staticmethod(kernel.differentiate)
    return type(name, (torch.autograd.Function,), members)


def _under_autograd(
    kernel: Kernel[Any], compute: Callable[[Sequence[Any], bool], Tensors | None]
) -> Callable[..., Tensors]:
    # A forward that takes ctx costs half the host time of one with setup_context.
    def forward(ctx: Any, *values: Any) -> Tensors:
        outputs = compute(values, True)
        if outputs is None:
            raise ValueError("the shortcut does not take these arguments")
        kernel.setup_context(ctx, values, outputs)
        return outputs

    return _torch.direct_apply(_function(kernel, forward=staticmethod(forward)))
