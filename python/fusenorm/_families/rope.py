"""`qk_norm_rope`, and the rotation without the norm."""

from typing import Any

import torch
from torch import Tensor

from fusenorm import _C, _checks
from fusenorm._families.family import Family
from fusenorm._kernels.results import Tensors
from fusenorm._kernels.rope import ROPE, RopeCall


class Rope(Family[RopeCall]):
    record = RopeCall

    def check(self, call: RopeCall) -> None:
        q, k = call.q, call.k
        _checks.tensor("q", q)
        if q.dim() < 2:
            raise _checks.wrong_value("q", "shape [..., heads, head_dim]", list(q.shape))
        _checks.tensor("k", k, dtypes=(q.dtype,), device=q.device)
        if k.dim() != q.dim() or k.shape[:-2] != q.shape[:-2] or k.shape[-1] != q.shape[-1]:
            raise _checks.wrong_value(
                "k", f"q's shape {list(q.shape)}, but for the heads", list(k.shape)
            )
        _checks.per_column("q_weight", call.q_weight, q)
        _checks.per_column("k_weight", call.k_weight, q)
        _check_table("cos", call.cos, q)
        _check_table("sin", call.sin, q)
        if call.sin.shape[-1] != call.cos.shape[-1]:
            raise _checks.wrong_value(
                "sin", f"the width of cos, {call.cos.shape[-1]}", call.sin.shape[-1]
            )
        _checks.number("eps", call.eps, at_least=0)
        _checks.number("weight_offset", call.weight_offset)
        _checks.flag("round_before_weight", call.round_before_weight)
        _checks.flag("interleaved", call.interleaved)

    def fused(self, call: RopeCall) -> Tensors:
        cos, sin = [_for_each_token(table.detach(), call.q) for table in (call.cos, call.sin)]
        return ROPE(*call[:4], cos, sin, *call[6:])[:2]

    def native(self, call: RopeCall) -> Tensors:
        q, k = call.natively(call.q, call.q_weight), call.natively(call.k, call.k_weight)
        return q.to(call.q.dtype).contiguous(), k.to(call.q.dtype).contiguous()

    def shortcut(self, fields: tuple[Any, ...]) -> Any:
        q, k, q_weight, k_weight, cos, sin, *options = fields
        trains = _C.plain_and_differentiated(q, k, q_weight, k_weight, cos, sin)
        if trains is None or (trains and (cos.requires_grad or sin.requires_grad)):
            return None
        cos, sin = _for_each_token(cos, q), _for_each_token(sin, q)
        values = q, k, q_weight, k_weight, cos, sin, *options
        return (ROPE.training_shortcut(*values) if trains else ROPE.shortcut(values, False))[:2]


def _check_table(name: str, table: Tensor, q: Tensor) -> None:
    _checks.tensor(name, table, device=q.device)
    tokens = q.shape[:-2]
    sizes = zip(reversed(table.shape[:-1]), reversed(tokens), strict=False)
    if table.dim() >= q.dim() or any(size != 1 and size != whole for size, whole in sizes):
        expected = f"shape [..., rotary_dim], where ... broadcasts to {list(tokens)}"
        raise _checks.wrong_value(name, expected, list(table.shape))
    if table.shape[-1] % 2 or table.shape[-1] > q.shape[-1]:
        raise _checks.wrong_value(name, f"an even width of at most {q.shape[-1]}", table.shape[-1])


def _for_each_token(table: Tensor, q: Tensor) -> Tensor:
    tokens = q.shape[:-2]
    if not torch.compiler.is_compiling() and table.shape[:-1] == tokens:
        return table
    return table.expand(*tokens, table.shape[-1])


ROPES = Rope()
