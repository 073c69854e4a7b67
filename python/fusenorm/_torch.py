"""What state PyTorch is in. Every use of its private functions is in this file."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., object])

is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_transforms_are_active = torch._C._are_functorch_transforms_active
_has_storage = torch._C._has_storage

# src/python/shortcut.cpp reads these, and `forward_ad` and `mark_written`, by name.
OBSERVERS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    _transforms_are_active,
    torch._C._is_tracing,
)
Parameter = torch.nn.Parameter
is_grad_enabled = torch.is_grad_enabled
DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in DType's order
current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def _allocator(device: str) -> Callable[..., Tensor]:
    """Inductor's own, which skips the dispatcher and so takes half the time of `empty_like`."""

    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device}", public)


empty_on_cpu, empty_on_current_gpu = _allocator("cpu"), _allocator("cuda")


def fixed_when_traced(function: _Function) -> _Function:
    """Have `torch.compile` call this once while it traces, and keep the result.

    This is `torch.compiler.assume_constant_result`, which would take a second to import.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_observed() -> bool:
    """Whether a tracer, mode or transform needs to see each operator that runs."""
    return is_dynamo_compiling() or any(observer() for observer in OBSERVERS)


def is_transformed() -> bool:
    """Whether eager code runs under `vmap` or another transform of `torch.func`."""
    return not is_dynamo_compiling() and _transforms_are_active()


@fixed_when_traced
def _is_exporting() -> bool:
    """Traced, PyTorch 2.11's function is true under `torch.compile` as well."""
    return torch.compiler.is_exporting()


def compiles_plain_training(tensors: Iterable[Tensor | None]) -> bool:
    """While Dynamo traces: whether the graph is for ordinary autograd on ordinary tensors."""
    if not torch.is_grad_enabled() or _is_exporting() or _transforms_are_active():
        return False
    return all(tensor is None or type(tensor) in (Tensor, Parameter) for tensor in tensors)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents for forward-mode differentiation."""
    return forward_ad._current_level >= 0


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values. DLPack exports some others without a word."""
    return (
        type(tensor) in (Tensor, Parameter)
        and _has_storage(tensor)
        and not (tensor.is_neg() or tensor.is_meta or tensor._is_zerotensor())
    )


def require_dense_columns(*tensors: Tensor | None) -> None:
    """For the shortcuts."""
    for tensor in tensors:
        if tensor is not None and tensor.stride(-1) != 1:
            raise ValueError("the general route copies such a tensor, for the faster kernel")


def empty_rows(rows: Tensor) -> Tensor:
    """For the shortcuts: a dense tensor like `rows`."""
    if rows.is_contiguous():
        return torch.empty_like(rows)  # a keyword argument would add a third to its cost
    require_dense_columns(rows)
    return torch.empty_like(rows, memory_format=torch.contiguous_format)


def empty_vector(like: Tensor, dtype: torch.dtype) -> Tensor:
    """`like.new_empty(0)`, sooner for a real tensor."""
    if type(like) is Tensor:
        if like.is_cuda and like.get_device() == current_gpu():
            return empty_on_current_gpu((0,), (1,), dtype)
        if like.is_cpu:
            return empty_on_cpu((0,), (1,), dtype)
    return like.new_empty((0,), dtype=dtype)


def key_below_autograd(keys: Any) -> Any:
    """The dispatch key that a call with these keys goes to after its autograd kernel."""
    return (keys & torch._C._after_autograd_keyset).highestPriorityTypeId()


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


@fixed_when_traced
def dtensor_is_imported() -> bool:
    return "torch.distributed.tensor" in sys.modules


def is_dtensor(tensor: Tensor) -> bool:
    return dtensor_is_imported() and isinstance(tensor, torch.distributed.tensor.DTensor)


def mark_written(tensors: Iterable[Tensor | None]) -> None:
    """Bump version counters, so that autograd notices a saved tensor being overwritten."""
    torch._C._increment_version([tensor for tensor in tensors if tensor is not None])


def is_autocast(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module does more than run its `forward`."""
    everyone = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everyone._global_forward_hooks
        or everyone._global_forward_pre_hooks
        or everyone._global_backward_hooks
        or everyone._global_backward_pre_hooks
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python steps that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]
