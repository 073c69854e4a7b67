"""What the registry needs to know about a family of operations."""

import abc
from typing import Any, Generic, TypeVar

from torch import Tensor

Call = TypeVar("Call", bound=tuple[Any, ...])


class Family(abc.ABC, Generic[Call]):
    """`Call` is a named tuple: the public functions' parameters, and what tells those apart."""

    record: Any

    @abc.abstractmethod
    def check(self, call: Call) -> None:
        """Raise TypeError or ValueError unless every back end may assume that the call is sound."""

    @abc.abstractmethod
    def fused(self, call: Call) -> Any:
        """Run a checked call on the C++ kernels."""

    @abc.abstractmethod
    def native(self, call: Call) -> Any:
        """Compute a checked call in plain PyTorch, without writing to its arguments."""

    def deliver(self, call: Call, computed: Any) -> Any:
        """Turn what `native` computed into the call's result, in its `out` if it has one."""
        return computed

    def first_tensor(self, call: Call) -> Tensor:
        return call[0]  # type: ignore[no-any-return]

    def beyond_kernels(self, call: Call) -> str | None:
        """Why the C++ kernels cannot take a checked call, if they cannot."""
        return None

    def shortcut(self, fields: tuple[Any, ...]) -> Any:
        """Try an unchecked call straight on the binding; None sends it the ordinary way.

        Checking in Python would cost more than a small call itself. The C++ core refuses whatever
        `check` does, before writing anything, and the ordinary way then explains why.
        """
        return None
