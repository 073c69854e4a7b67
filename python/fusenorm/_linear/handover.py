"""The kernel that writes a layer's dy may find its FP8 scales, and leave them at the layer's node.

They hold only while nothing changes dy on its way. Its identity and version show a sum of gradients
and an operation in place. A hook could also write through `.data`, so no hook may lie on that way.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusenorm._ops.products.fp8_by_rows import Scales
from fusenorm._torch import internals


def equip(function: type[torch.autograd.Function]) -> None:
    """PyTorch does not tell whether a node has hooks, so this function's nodes note it."""

    def noting(register: Callable[..., object]) -> Callable[..., object]:
        def registering(node: Any, hook: object) -> object:
            node.has_hooks = True
            return register(node, hook)

        return registering

    kind = internals.node_class(function)
    kind.has_hooks, kind.left_scales = False, None
    kind.register_hook = noting(kind.register_hook)
    kind.register_prehook = noting(kind.register_prehook)


def leave(giver: Any, y: Tensor, dy: Tensor, scales: Scales) -> None:
    """For the node that made y, from the one that is about to return dy."""
    taker: Any = y.grad_fn
    if giver.has_hooks or getattr(taker, "has_hooks", True) or internals.has_tensor_hooks(y):
        return
    taker.left_scales = weakref.ref(dy), dy._version, scales


def take(node: Any, dy: Tensor) -> Scales | None:
    if node.left_scales is None:
        return None
    scales: Scales
    (reference, version, scales), node.left_scales = node.left_scales, None
    return scales if reference() is dy and version == dy._version else None
