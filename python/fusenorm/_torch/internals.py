"""What state PyTorch is in, and the private functions of its that we call.

Each is looked up once, with what stands in for it if it is gone. src/python/torch.cpp reads some of
these by name.
"""

import contextlib
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

from fusenorm import _C
from fusenorm._torch.names import lacking, private

if TYPE_CHECKING:
    Operator = torch._ops.OpOverload[..., Any]
else:
    Operator = object

_Function = TypeVar("_Function", bound=Callable[..., object])
_Flag = Callable[[], bool]
_Guard = Callable[[], contextlib.AbstractContextManager[object]]

Parameter = torch.nn.Parameter
DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in DType's order
# The attributes of each class whose instances a signature looks into.
RECORDS: dict[type, tuple[str, ...]] = {}
is_dynamo_compiling = torch.compiler.is_dynamo_compiling

# Without any one of these, every call counts as observed and goes to the `native` back end.
if private("autograd.forward_ad._current_level") is None:
    forward_ad = types.SimpleNamespace(_current_level=-1)  # type: ignore[assignment]
# Whether this runs under `vmap` or another transform of `torch.func`.
is_transformed: _Flag = private("_C._are_functorch_transforms_active", lambda: True)
_is_tracing: _Flag = private("_C._is_tracing", lambda: False)
_count_dispatch_modes = private("_C._len_torch_dispatch_stack")
has_function_modes = private("_C._is_torch_function_mode_enabled")
count_function_modes = private("_C._len_torch_function_stack")
pop_function_mode = private("_C._pop_torch_function_stack")
push_function_mode = private("_C._push_on_torch_function_stack")
DeviceContext = private("utils._device:DeviceContext")
enter_gpu, leave_gpu = private("cuda._exchange_device"), private("cuda._maybe_exchange_device")
# The caching allocator, by size and stream. A build for the CPU alone has none.
borrow_on_gpu, return_to_gpu = (
    torch.version.cuda and private(f"_C._cuda_cudaCachingAllocator_raw_{verb}")
    for verb in ("alloc", "delete")
)
# Bumps version counters, so that autograd notices a saved tensor being overwritten.
mark_written: Callable[[Sequence[Tensor]], None] = private("_C._increment_version")
below_autograd: _Guard = private("_C._AutoDispatchBelowAutograd")
_after_autograd: torch.DispatchKeySet = private("_C._after_autograd_keyset")
without_autocast: _Guard = private("_C._DisableAutocast")
without_modes: _Guard = private(
    "utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)
# Lets a `SingleLevelFunction` run in an operator under `torch.func`, as PyTorch's own formulas do.
single_level: _Guard = private("_functorch.utils:enable_single_level_autograd_function")
SingleLevelFunction: type = private("autograd.function._SingleLevelFunction")
top_hooks = private("_C._autograd._top_saved_tensors_default_hooks", lambda _: None)
OBSERVERS = (lambda: True,) if lacking else (_count_dispatch_modes, is_transformed, _is_tracing)

_SLOWER = "does the same work in a slower way"
_is_any_autocast_enabled: _Flag = private("_C._is_any_autocast_enabled", lambda: True, _SLOWER)
share_storage: Callable[[Tensor, Tensor], bool] = private(
    "_C._is_alias_of", lambda a, b: a.untyped_storage() is b.untyped_storage(), _SLOWER
)
# Unlike a view, its result may be changed in place after it leaves an autograd function.
reshaped: Callable[[Tensor, Sequence[int]], Tensor] = private(
    "ops.aten._unsafe_view.default", lambda tensor, shape: tensor.view(shape).clone(), _SLOWER
)
copy_each: Callable[[list[Tensor], list[Tensor]], object] = private(
    "_foreach_copy_", lambda targets, sources: list(map(Tensor.copy_, targets, sources)), _SLOWER
)
zero_each: Callable[[list[Tensor]], object] = private(
    "_foreach_zero_", lambda tensors: list(map(Tensor.zero_, tensors)), _SLOWER
)
# These four tell of the current backward pass.
backward_pass: Callable[[], int] = private("_C._current_graph_task_id", lambda: -1, _SLOWER)
will_run: Callable[[object], bool] = private(
    "_C._will_engine_execute_node", lambda _: False, _SLOWER
)
keeps_graph: _Flag = private(
    "_C._autograd._get_current_graph_task_keep_graph", lambda: True, _SLOWER
)
# Unlike `autograd.grad`, or `backward` with `inputs`.
fills_every_grad: _Flag = private("autograd._is_checkpoint_valid", lambda: False, _SLOWER)
add_each: Callable[[list[Tensor], list[Tensor]], object] = private(
    "_foreach_add_", lambda targets, sources: list(map(Tensor.add_, targets, sources)), _SLOWER
)
# It shares the memory until either tensor is written.
lazy_clone: Callable[[Tensor], Tensor] = private("_lazy_clone", torch.clone, _SLOWER)
_multiply_each = private("_foreach_mul", lambda tensors, _: map(torch.clone, tensors), _SLOWER)
without_subclasses: _Guard = private(
    "_C.DisableTorchFunctionSubclass", contextlib.nullcontext, _SLOWER
)
_NO_GRAPHS = "replays nothing from CUDA graphs"
# A storage that does not own its memory, by address, device and size.
storage_at = private("_C._construct_storage_from_data_pointer", None, _NO_GRAPHS)
leave_pool: Any = torch.version.cuda and private("_C._cuda_endAllocateToPool", None, _NO_GRAPHS)
_has_kernel = private(
    "_C._dispatch_has_kernel_for_dispatch_key", None, "takes autocast to leave a norm's dtype alone"
)
flash_attention = private(
    "ops.aten._flash_attention_forward.default", None, "attends to each sequence by itself"
)
scaled_mm = private("_scaled_mm", None, "multiplies FP8 values in float32")
scaled_grouped_mm = private("_scaled_grouped_mm", None, "multiplies FP8 experts one by one")


_UNNAMED = "does not show its eager calls to torch.profiler"
# The binding reads the flag from this dictionary, which is quicker than any call.
profiler_state = vars(torch.autograd.profiler)
_Event = private("_C._profiler._RecordFunctionFast", contextlib.nullcontext, _UNNAMED)
_UNPROFILED = contextlib.nullcontext()
private("autograd.profiler._is_profiler_enabled", None, _UNNAMED)
_UNREGISTERED = "cannot pass its own kinds of result through torch.export or torch.func"
pytree = private("utils:_pytree", None, _UNREGISTERED)
register_pytree_node, register_namedtuple = (
    private(f"utils._pytree:{name}", lambda *_, **__: None, _UNREGISTERED)
    for name in ("register_pytree_node", "_register_namedtuple")
)


def _allocator(device: str) -> Callable[..., Tensor]:
    """Inductor's own, which skips the dispatcher and so takes half the time of `empty_like`."""

    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return private(f"_C._dynamo.guards._empty_strided_{device}", public, _SLOWER)  # type: ignore[no-any-return]


empty_on_cpu, empty_on_current_gpu = _allocator("cpu"), _allocator("cuda")


def fixed_when_traced(function: _Function) -> _Function:
    """Have `torch.compile` call this once while it traces, and keep the result.

    This is `torch.compiler.assume_constant_result`, which would take a second to import.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, whose import waits until the first call."""
    disable = private("_disable_dynamo", torch.compiler.disable, _SLOWER)
    return disable(function)  # type: ignore[no-any-return]


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """Shows the time within it to a profiler, if one runs."""
    on = profiler_state.get("_is_profiler_enabled")
    return _Event(f"fusenorm::{name}") if on else _UNPROFILED


def begin_event(name: str) -> contextlib.AbstractContextManager[object]:
    (event := profiled(name)).__enter__()
    return event


def end_event(event: contextlib.AbstractContextManager[object]) -> None:
    event.__exit__(None, None, None)


def copies(tensors: list[Tensor]) -> list[Tensor]:
    """Of floating-point tensors, in one kernel."""
    return list(_multiply_each(tensors, 1)) if tensors else []


def is_observed() -> bool:
    """Whether a tracer, mode or transform needs to see each operator that runs."""
    return is_dynamo_compiling() or _C.is_observed()


def is_jit_tracing() -> bool:
    return not is_dynamo_compiling() and _is_tracing()


def needs_modules() -> bool:
    """Whether a tracer or transform is at work, for which each module must really be called."""
    return (
        _C.is_observed() and (is_transformed() or _is_tracing() or torch.compiler.is_exporting())
    ) or in_forward_mode()


def base_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def has_tensor_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    home = sys.modules[torch.optim.Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or home._global_optimizer_pre_hooks or home._global_optimizer_post_hooks)


def has_global_hooks() -> object:
    """True if a hook is registered for every module."""
    return (
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


@fixed_when_traced
def _is_exporting() -> bool:
    """Traced, PyTorch 2.11's function is true under `torch.compile` as well."""
    return torch.compiler.is_exporting()


@fixed_when_traced
def is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_plain_training(tensors: Iterable[Tensor | None]) -> bool:
    """Whether this runs, or is compiled, for ordinary autograd on ordinary tensors."""
    if not torch.is_grad_enabled() or _is_exporting() or is_transformed():
        return False
    return all(tensor is None or type(tensor) in (Tensor, Parameter) for tensor in tensors)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents for forward-mode differentiation."""
    return forward_ad._current_level >= 0


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values, and can be looked at now."""
    return not is_dynamo_compiling() and _C.is_plain(tensor)


def may_read(tensor: Tensor) -> bool:
    """Whether the host may wait for its values, and act on them: nothing is recording this call."""
    if not is_plain(tensor) or needs_modules():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def keys_below_autograd(keys: torch.DispatchKeySet) -> torch.DispatchKeySet:
    return keys & _after_autograd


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


def all_reduced(tensor: Tensor, group: "torch.distributed.ProcessGroup") -> Tensor:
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
    known = _has_kernel is not None and key in torch.DispatchKey.__members__
    return known and bool(_has_kernel(f"aten::{operator}", key))


def is_in_backward() -> bool:
    return backward_pass() != -1


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python steps that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def node_class(function: type[torch.autograd.Function]) -> Any:
    """Of the nodes that it puts into autograd's graph."""
    return function._backward_cls
