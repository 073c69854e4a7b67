"""What state PyTorch is in. The uses of its private functions are in this file.

src/python/torch.cpp reads some of these by name.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext as DeviceContext

from fusenorm import _C

_Function = TypeVar("_Function", bound=Callable[..., object])

Parameter = torch.nn.Parameter
DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in DType's order
# The attributes of each class whose instances a signature looks into.
RECORDS: dict[type, tuple[str, ...]] = {}

is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_transforms_are_active = torch._C._are_functorch_transforms_active
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
OBSERVERS = (torch._C._len_torch_dispatch_stack, _transforms_are_active, torch._C._is_tracing)
has_function_modes = torch._C._is_torch_function_mode_enabled
count_function_modes = torch._C._len_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
enter_gpu, leave_gpu = torch.cuda._exchange_device, torch.cuda._maybe_exchange_device
# Bumps version counters, so that autograd notices a saved tensor being overwritten.
mark_written = torch._C._increment_version
share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
# Unlike a view, its result may be changed in place after it leaves an autograd function.
reshaped = torch.ops.aten._unsafe_view.default
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # during a backward pass
backward_pass = torch._C._current_graph_task_id
will_run = torch._C._will_engine_execute_node  # in this backward pass
below_autograd = torch._C._AutoDispatchBelowAutograd
# Lets a `SingleLevelFunction` run in an operator under `torch.func`, as PyTorch's own formulas do.
SingleLevelFunction = torch.autograd.function._SingleLevelFunction
without_autocast = torch._C._DisableAutocast
without_modes = torch.utils._python_dispatch._disable_current_modes
copy_each = torch._foreach_copy_
single_level = enable_single_level_autograd_function


def _allocator(device: str) -> Callable[..., Tensor]:
    """Inductor's own, which skips the dispatcher and so takes half the time of `empty_like`."""

    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device}", public)


empty_on_cpu, empty_on_current_gpu = _allocator("cpu"), _allocator("cuda")
# The caching allocator, by size and stream. A build for the CPU alone has none.
borrow_on_gpu = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
return_to_gpu = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)


def fixed_when_traced(function: _Function) -> _Function:
    """Have `torch.compile` call this once while it traces, and keep the result.

    This is `torch.compiler.assume_constant_result`, which would take a second to import.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_observed() -> bool:
    """Whether a tracer, mode or transform needs to see each operator that runs."""
    return is_dynamo_compiling() or _C.is_observed()


def needs_modules() -> bool:
    """Whether a tracer or transform is at work, for which each module must really be called."""
    return (
        _C.is_observed()
        and (_transforms_are_active() or torch._C._is_tracing() or torch.compiler.is_exporting())
    ) or in_forward_mode()


def is_transformed() -> bool:
    """Whether this runs under `vmap` or another transform of `torch.func`."""
    return _transforms_are_active()


@fixed_when_traced
def _is_exporting() -> bool:
    """Traced, PyTorch 2.11's function is true under `torch.compile` as well."""
    return torch.compiler.is_exporting()


@fixed_when_traced
def is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_plain_training(tensors: Iterable[Tensor | None]) -> bool:
    """Whether this runs, or is compiled, for ordinary autograd on ordinary tensors."""
    if not torch.is_grad_enabled() or _is_exporting() or _transforms_are_active():
        return False
    return all(tensor is None or type(tensor) in (Tensor, Parameter) for tensor in tensors)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents for forward-mode differentiation."""
    return forward_ad._current_level >= 0


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values, and can be looked at now."""
    return not is_dynamo_compiling() and _C.is_plain(tensor)


def is_sole_user(tensor: Tensor) -> bool:
    """Whether no other tensor or array has its memory."""
    tensors = tensor, torch.empty(1, device="cpu")
    own, alone = (torch._C._storage_Use_Count(t.untyped_storage()._cdata) for t in tensors)
    return own == alone


def keys_below_autograd(keys: Any) -> Any:
    return keys & torch._C._after_autograd_keyset


def records_gradients() -> bool:
    """`enable_grad` has no effect inside `inference_mode`."""
    return torch.is_grad_enabled() and (
        is_dynamo_compiling() or not torch.is_inference_mode_enabled()
    )


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    return records_gradients() and any(t is not None and t.requires_grad for t in tensors)


def savable(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """With a copy in place of each that was made in inference mode, which autograd cannot save."""
    if is_dynamo_compiling() or not any(map(Tensor.is_inference, tensors)):
        return tensors
    return tuple([tensor.clone() if tensor.is_inference() else tensor for tensor in tensors])


@fixed_when_traced
def dtensor_is_imported() -> bool:
    return "torch.distributed.tensor" in sys.modules


def is_dtensor(tensor: Tensor) -> bool:
    return dtensor_is_imported() and isinstance(tensor, torch.distributed.tensor.DTensor)


def all_reduced(tensor: Tensor, group: Any) -> Tensor:
    """The public one works in place, and then a compiled autograd function loses its gradient."""
    collectives = torch.ops._c10d_functional
    total: Tensor = collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group.group_name))
    return total


def is_autocast(tensor: Tensor) -> bool:
    if not (is_dynamo_compiling() or _is_any_autocast_enabled()):  # a tenth of the cost
        return False
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


@fixed_when_traced
def autocast_widens(operator: str, device: str) -> bool:
    """For ATen's norms, which autocast runs in float32 on some devices and in some releases."""
    key = f"Autocast{device.upper()}"
    known = key in torch._C.DispatchKey.__members__
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key)


def is_in_backward() -> bool:
    return backward_pass() != -1


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python steps that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]
