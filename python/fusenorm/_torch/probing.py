"""What `patch` needs in order to watch the operators that a probe runs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from fusenorm._torch.internals import Operator
from fusenorm._torch.names import private

_EFFECT = "cannot prove what a model's code computes, and `patch` leaves that code unfused"
_push = private("_C._push_on_torch_dispatch_stack", None, _EFFECT)
_pop = private("_C._pop_torch_dispatch_stack", None, _EFFECT)
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = private("utils._python_dispatch:TorchDispatchMode", object, _EFFECT)


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first operator would import the compiler, which takes seconds."""
        return False


@contextlib.contextmanager
def dispatching_to(mode: DispatchMode) -> Iterator[None]:
    """For this thread alone. `with mode` would also set flags that the whole process reads."""
    _push(mode)
    try:
        yield
    finally:
        _pop(None)


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def writes(operator: Operator) -> bool:
    return bool(operator._schema.is_mutable)


def arguments_of(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """By name, with the defaults."""
    found = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return found | dict(zip(found, args, strict=False)) | dict(kwargs)


def written(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[object]:
    """The arguments that it writes to."""
    given = arguments_of(operator, args, kwargs) if writes(operator) else {}
    arguments = operator._schema.arguments if given else []
    return [given[a.name] for a in arguments if a.alias_info and a.alias_info.is_write]
