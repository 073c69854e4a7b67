"""`Call`, the record that declares a kernel.

Its fields are the operator's arguments. The schema, the binding's call, autograd, and the fake,
vmap and sharding rules all come from them and from its few methods.
"""

import dataclasses
import enum
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from fusenorm._base.scales import ScaleLayout
from fusenorm._torch.internals import Operator

_T = TypeVar("_T")
Named = dict[str, Tensor]
Wanted = dict[str, torch.dtype]
Returned = Tensor | Sequence[Tensor]  # by an operator


class Role(enum.Enum):
    ROWS = enum.auto()  # has x's leading dimensions, and each row depends on that row alone
    TOKENS = enum.auto()  # one row for all the heads of a token, like RoPE's cos; it broadcasts
    SAMPLES = enum.auto()  # x's rank, with size 1 where it is broadcast or was summed
    SHARED = enum.auto()  # the same for every row, like a weight
    SUM = enum.auto()  # a sum over the rows, like a weight's gradient
    HEADS = enum.auto()  # a row for each head, the same for every token
    HEAD_SUMS = enum.auto()  # for each head, a sum over the tokens
    FLAT_ROWS = enum.auto()  # one row for each of x's, in a column-major matrix
    TILED = enum.auto()  # rows interleaved in a flat buffer
    WHOLE = enum.auto()  # needs all rows at once, like a mean


BROADCAST = (Role.TOKENS, Role.SAMPLES)
PER_ROW = (Role.ROWS, *BROADCAST)

# What a field's annotation can say. A plain `Tensor` is shared by all rows.
Rows = Annotated[Tensor, Role.ROWS]
Tokens = Annotated[Tensor, Role.TOKENS]
Constant = Annotated[_T, "constant"]  # gets no gradient
Statistics = Annotated[Rows, "constant", "contiguous"]
# Exported programs hold the schemas. A new field is `Added`: it comes last, and has its default.
Added = Annotated[_T, "added"]
Local = Annotated[_T, "local"]  # an argument of the function that never reaches the operator


class Parameter(NamedTuple):
    name: str
    kind: type
    optional: bool
    marks: tuple[object, ...]
    default: object


class Result(NamedTuple):
    role: Role
    shape: tuple[int, ...]
    dtype: torch.dtype
    differentiable: bool = True
    # For scales, which a kernel takes as a bare buffer: how they must lie in memory.
    layout: ScaleLayout | None = None

    def empty(self, like: Tensor) -> Tensor:
        return (self.layout or ScaleLayout(self.shape, self.dtype)).empty(like)


class Spec(NamedTuple):
    """All that `Call.results` may ask of a tensor."""

    shape: tuple[Any, ...]
    dtype: torch.dtype


class Route(Protocol):
    """A way to compute. Code that is given one runs it now, or has it recorded as a plan."""

    def launch(self, call: "Call", given: Named) -> Named:
        """The call's outputs, in the `given` tensors where there are any."""

    def then(self, function: Callable[..., object], *arguments: object) -> None:
        """Do something with those outputs."""


class Call:
    """Subclasses are keyword-only dataclasses. Their first field holds rows.

    A plan is kept for all calls of one signature (src/python/signature.hpp). So only `results` may
    use leading sizes, and only by adding, multiplying and dividing; and no method may branch on a
    float's value. `check` and `formula` are free of both rules.
    """

    name: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]]
    # The outputs that the caller may bring, through the operator `<name>_into`.
    writable: ClassVar[tuple[str, ...]] = ()
    for_backward: ClassVar[tuple[str, ...]] = ()  # the outputs that only the backward pass reads
    # The trailing dimensions of a tensor of rows that must stay apart when the others are merged.
    token_rank: ClassVar[int] = 1
    composed: ClassVar[bool] = False  # whether `compute` runs it, and no `Binding` or plan

    # `operators.kernel` fills these in.
    parameters: ClassVar[tuple[Parameter, ...]]
    names: ClassVar[tuple[str, ...]]
    all_names: ClassVar[tuple[str, ...]]  # with the local ones
    into_names: ClassVar[tuple[str, ...]]
    tensor_names: ClassVar[tuple[str, ...]]
    floats: ClassVar[tuple[str, ...]]
    operator: ClassVar[Operator]
    body: ClassVar[Any]  # the operator's, below autograd
    operator_into: ClassVar[Operator]

    @classmethod
    def of(cls, **arguments: object) -> Self:
        """The record for a public function's arguments."""
        return cls(**arguments)

    def check(self) -> None:
        """Raise TypeError or ValueError for a bad argument, and fill in what it left open."""

    def beyond_kernels(self) -> str | None:
        """Why the C++ kernels cannot take a checked call, if they cannot."""
        return None

    def results(self) -> dict[str, Result]:
        """The outputs that this call has."""
        raise NotImplementedError

    def formula(self) -> Named:
        """Those outputs in plain PyTorch, in their own dtypes or in float32."""
        raise NotImplementedError

    def compute(self) -> Named:
        """Those outputs by other kernels and PyTorch's products, without autograd or autocast."""
        raise NotImplementedError

    def execute(self, route: Route) -> Any:
        """What the public function returns."""
        return route.launch(self, {})[self.outputs[0]]

    def kept(self) -> Sequence[str]:
        """The tensors that `backward` reads, among the fields and outputs."""
        return ()

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        """The fields' gradients, given the outputs'. Tensor fields that were not kept are None."""
        raise NotImplementedError

    def buffers(self) -> dict[str, ScaleLayout]:
        """The fields that the kernel takes as bare buffers."""
        return {}

    def roles(self) -> dict[str, Role]:
        """Of the tensors that this call has."""
        marks = {parameter.name: parameter.marks for parameter in self.parameters}
        return {
            name: next((mark for mark in marks[name] if isinstance(mark, Role)), Role.SHARED)
            for name in self.tensors()
        }

    def first(self) -> Tensor:
        return getattr(self, self.names[0])  # type: ignore[no-any-return]

    def tensors(self) -> Named:
        return {n: t for n in self.tensor_names if (t := getattr(self, n)) is not None}

    def named(self, returned: Returned) -> Named:
        """The operator's outputs, without the empty booleans that stand for absent ones."""
        tensors = [returned] if isinstance(returned, Tensor) else returned
        listed = zip(self.outputs, tensors, strict=True)
        return {name: tensor for name, tensor in listed if tensor.dtype is not torch.bool}

    def marked(self, mark: str) -> set[str]:
        return {parameter.name for parameter in self.parameters if mark in parameter.marks}

    def replaced(self, **fields: object) -> Self:
        return type(self)(**{**{n: getattr(self, n) for n in self.all_names}, **fields})

    @classmethod
    def like(cls, other: "Call", **fields: object) -> Self:
        """With `other`'s fields of the same names, and these."""
        return cls(**{**{n: getattr(other, n) for n in cls.names if n in other.names}, **fields})


def parameters_of(record: type[Call]) -> tuple[Parameter, ...]:
    """In the schema's order: the kernel's own fields, those that it shares, then added ones."""
    kernels = [kind for kind in record.__mro__ if "name" in vars(kind)]
    own = [name for kind in kernels for name in kind.__annotations__]
    found = []
    for field in dataclasses.fields(record):  # type: ignore[arg-type]
        kind, optional, marks = field.type, False, ()
        while inner := typing.get_args(kind):
            optional = optional or type(None) in inner
            kind, marks = inner[0], marks + getattr(kind, "__metadata__", ())
        if "local" not in marks:
            found.append(Parameter(field.name, kind, optional, marks, field.default))  # type: ignore[arg-type]
    return tuple(sorted(found, key=lambda p: ("added" in p.marks, p.name not in own)))


def optional(role: Role, shape: tuple[int, ...], **dtypes: torch.dtype | None) -> dict[str, Result]:
    """Results of one shape, each of which is wanted if it has a dtype."""
    return {name: Result(role, shape, dtype) for name, dtype in dtypes.items() if dtype is not None}
