"""The operators `rope` and `rope_backward`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm import _C, _torch
from fusenorm._kernels.backward import BackwardKernel, dtype_if, pulled_back, workspace
from fusenorm._kernels.kernel import Kernel
from fusenorm._kernels.results import Result, Role, Tensors, optional
from fusenorm._native import rope as native

_TENSORS = "Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin"
_OPTIONS = (
    "int normalise, float eps, float weight_offset, bool round_before_weight, bool interleaved"
)
_ROLES = (Role.ROWS, Role.ROWS, Role.SHARED, Role.SHARED, Role.TOKENS, Role.TOKENS)


class RopeCall(NamedTuple):
    q: Tensor
    k: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tensor
    sin: Tensor
    normalise: int = 1
    eps: float = 1e-6
    weight_offset: float = 0.0
    round_before_weight: bool = False
    interleaved: bool = False

    def for_binding(self) -> tuple[Any, ...]:
        return *self[:6], *self[7:], bool(self.normalise)

    def natively(self, x: Tensor, weight: Tensor | None) -> Tensor:
        """The result for q or for k, in float32."""
        n = x.float()
        if self.normalise:
            early = x.dtype if self.round_before_weight else torch.float32
            n = native.normalised(x, weight, self.eps, self.weight_offset, early)
        return native.embed(n, self.cos, self.sin, self.interleaved)


class GradientArguments(NamedTuple):
    call: RopeCall
    statistics: Sequence[Tensor | None]
    dy: Sequence[Tensor | None]
    wanted: Sequence[bool]


class RopeKernel(Kernel[RopeCall]):
    name = "rope"
    parameters = f"{_TENSORS}, {_OPTIONS}"
    outputs = ("q_out", "k_out", "q_statistics", "k_statistics")
    for_backward = 2
    token_rank = 2

    def unpack(self, values: Sequence[Any]) -> RopeCall:
        return RopeCall._make(values)

    def roles(self, arguments: RopeCall) -> tuple[Role, ...]:
        return _ROLES

    def results(self, arguments: RopeCall) -> tuple[Result | None, ...]:
        sides = arguments.q, arguments.k
        statistics = [
            Result(Role.ROWS, (*x.shape[:-1], 1), torch.float32, differentiable=False)
            for x in sides
        ]
        return (
            *[Result(Role.ROWS, x.shape, x.dtype) for x in sides],
            *(statistics if arguments.normalise else (None, None)),
        )

    def launch(self, arguments: RopeCall, outputs: Tensors) -> None:
        _C.rope_forward(*arguments.for_binding(), *outputs)

    def shortcut(self, values: Sequence[Any], for_backward: bool) -> Tensors:
        q, k, q_weight, k_weight, cos, sin, normalise, eps, offset, early, interleaved = values
        _torch.require_dense_columns(cos, sin)
        outputs: Tensors = _torch.empty_rows(q), _torch.empty_rows(k)
        if for_backward and normalise:
            outputs += tuple([x.new_empty((*x.shape[:-1], 1), dtype=torch.float32) for x in (q, k)])
        else:
            outputs += None, None
        _C.rope_forward(
            q, k, q_weight, k_weight, cos, sin, eps, offset, early, interleaved, bool(normalise),
            *outputs,
        )  # fmt: skip
        return outputs

    def save(self, ctx: Any, values: Sequence[Any], outputs: Tensors) -> None:
        sides = values[:2] if self.unpack(values).normalise else (None, None)
        ctx.save_for_backward(*sides, *values[2:6], *outputs[2:])
        ctx.options = tuple(values[6:])

    def backward(self, ctx: Any, gradients: Tensors) -> Tensors:
        dq, dk = gradients[:2]
        q, k, *others = ctx.saved_tensors
        wanted = [
            want and dy is not None
            for want, dy in zip(ctx.needs_input_grad, (dq, dk) * 2, strict=False)
        ]
        if not any(wanted):
            return ()
        if q is None:  # the rotation alone reads only their shapes
            q, k = dk if dq is None else dq, dq if dk is None else dk
        return ROPE_BACKWARD(q, k, *others, dq, dk, *ctx.options, *wanted)


class RopeBackwardKernel(BackwardKernel[GradientArguments]):
    name = "rope_backward"
    parameters = (
        f"{_TENSORS}, Tensor? q_statistics, Tensor? k_statistics, Tensor? dq_out, Tensor? dk_out, "
        f"{_OPTIONS}, bool want_dq, bool want_dk, bool want_dq_weight, bool want_dk_weight"
    )
    outputs = ("dq", "dk", "dq_weight", "dk_weight")
    token_rank = 2

    def unpack(self, values: Sequence[Any]) -> GradientArguments:
        call = RopeCall._make((*values[:6], *values[10:-4]))
        return GradientArguments(call, values[6:8], values[8:10], values[-4:])

    def roles(self, arguments: GradientArguments) -> tuple[Role, ...]:
        return _ROLES + (Role.ROWS,) * 4

    def results(self, arguments: GradientArguments) -> tuple[Result | None, ...]:
        q, k = arguments.call[:2]
        roles, shapes = (
            (Role.ROWS, Role.ROWS, Role.SUM, Role.SUM),
            (q.shape, k.shape, q.shape[-1:], q.shape[-1:]),
        )
        dtypes = map(dtype_if, arguments.wanted, arguments.call[:4])
        return tuple(map(optional, roles, shapes, dtypes))

    def launch(self, arguments: GradientArguments, outputs: Tensors) -> None:
        call, saved, dy, _ = arguments
        statistics = [None if tensor is None else tensor.contiguous() for tensor in saved]
        larger = call.k if call.k.shape[-2] > call.q.shape[-2] else call.q
        _C.rope_backward(
            *call.for_binding(), *dy, *statistics, *outputs, workspace(larger, *outputs[2:])
        )

    def formula(self, arguments: GradientArguments) -> Tensors:
        call = arguments.call
        (dq, dq_weight), (dk, dk_weight) = (
            (None, None) if dy is None else pulled_back(call.natively, (x, weight), dy)
            for x, weight, dy in zip((call.q, call.k), call[2:4], arguments.dy, strict=True)
        )
        return dq, dk, dq_weight, dk_weight


ROPE = RopeKernel()
ROPE_BACKWARD = RopeBackwardKernel()
