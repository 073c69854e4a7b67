"""What linear layers compute, and which way of computing several of one input costs least."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, functional

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._dispatch.steering import thread
from fusenorm._linear import step as product_step
from fusenorm._linear.step import Recipe, as_rows, cast
from fusenorm._torch import checkpoints, internals
from fusenorm._torch.checkpoints import as_in_forward
from fusenorm._torch.internals import is_dynamo_compiling


def own_forward(kind: type[torch.nn.Module]) -> object:
    """That class's `forward`; or False, if other code has replaced it."""
    home = getattr(kind.forward, "__globals__", {}).get("__name__")
    return home == kind.__module__ and kind.forward


LINEAR = own_forward(Linear)
ORDINARY = (Tensor, internals.Parameter)  # a subclass may be quantised or sharded


class Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float
    dropout: Any


class Product(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapters: tuple[Adapter, ...] = ()


_recipes: dict[int, tuple[object, int, Recipe]] = {}  # by a tensor's id, for as long as it lives


def is_linear(layer: Any) -> bool:
    """Whether its `forward` is `torch.nn.Linear`'s."""
    return getattr(type(layer), "forward", None) is LINEAR and "forward" not in layer.__dict__


def may_recompute(sources: Sequence[Tensor | None]) -> bool:
    if not internals.needs_gradient(sources) or is_dynamo_compiling() or thread.priorities:
        return False
    # A checkpoint keeps nothing anyway, and can skip a last product only if that is PyTorch's own.
    return not (checkpoints.is_checkpointed() or internals.is_observed())


def note_recipe(y: Tensor, function: Callable[..., Tensor], sources: tuple[Any, ...]) -> Tensor:
    """Let products of y keep the sources, which y's own backward pass keeps already."""
    if may_recompute(sources):
        key = id(y)
        _recipes[key] = (
            weakref.ref(y, lambda _: _recipes.pop(key)),
            y._version,
            Recipe(function, sources),
        )
    return y


def settle(x: Any) -> Any:
    return x.function(*x.sources) if type(x) is Recipe else x


def multiply(x: Any, products: Sequence[Product]) -> Sequence[Tensor]:
    """Each product's result; or none, with nothing run, for tensors that we do not take."""
    recipe = x if type(x) is Recipe else None
    first = x if recipe is None else recipe.sources[0]
    autocast = internals.is_autocast(first)
    dtype = torch.get_autocast_dtype(first.device.type) if autocast else first.dtype
    adapters = [adapter for product in products for adapter in product.adapters]
    if not _takes(first, products, dtype, autocast):
        return []

    folds = len(adapters) > 0 and _can_fold(products, adapters)
    flat: list[Any] = []
    for weight, bias, own in products:
        flat += (weight, bias, *own[0][:2]) if folds and own else (weight, bias, None, None)
    keeps = internals.needs_gradient(flat[::2])
    if recipe is None or not keeps or first.dtype != dtype or (adapters and not folds):
        x = cast(settle(x), dtype)
        # With adapters the host bounds a step, and a norm that runs again would add 1% to it.
        recipe = _recipe_of(x) if keeps and not adapters else None

    shares = len(products) > 1 and first.requires_grad and torch.is_grad_enabled()
    if is_dynamo_compiling():
        together = folds or shares
    else:
        widens = autocast and keeps and first.is_cuda and not checkpoints.is_checkpointed()
        # A mode may keep a product's result, which must then not be changed in place.
        together = (folds or shares or widens or recipe) and not as_in_forward(
            internals.is_observed()
        )
    if not together:
        return [_adapted(functional.linear(x, *p[:2]), x, p.adapters) for p in products]
    results = product_step.run(dtype, adapters[0].scale if folds else 1.0, recipe, x, flat)
    if folds or not adapters:
        return results
    return [_adapted(y, x, product.adapters) for y, product in zip(results, products, strict=True)]


def _recipe_of(x: Tensor) -> Any:
    noted = None if is_dynamo_compiling() else _recipes.get(id(x))
    return noted[2] if noted is not None and noted[1] == x._version else None


def _takes(x: Tensor, products: Sequence[Product], dtype: torch.dtype, autocast: bool) -> bool:
    dtypes = FLOAT_DTYPES if autocast else (dtype,)
    # bfloat16 has float32's range. In float16 an adapter's gradients need autocast's loss scaling.
    low_rank = FLOAT_DTYPES if dtype == torch.bfloat16 else dtypes
    if not (_is_dense(x, dtypes) and x.dim()):
        return False
    for weight, bias, adapters in products:
        if not (_is_dense(weight, dtypes) and (bias is None or _is_dense(bias, dtypes))):
            return False
        for down, up, _, _ in adapters:
            if not (_is_dense(down, low_rank) and _is_dense(up, low_rank)):
                return False
    return True


def _is_dense(tensor: Any, dtypes: Sequence[torch.dtype]) -> bool:
    return type(tensor) in ORDINARY and tensor.dtype in dtypes and tensor.layout is torch.strided


def _can_fold(products: Sequence[Product], adapters: list[Adapter]) -> bool:
    """Whether the adapters' first products can be one."""
    for _, _, own in products:
        if own and (
            len(own) > 1 or own[0].dropout is not None or own[0].scale != adapters[0].scale
        ):
            return False
    return True


def _adapted(y: Tensor, x: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    for down, up, scale, dropout in adapters:
        low = functional.linear(x if dropout is None else dropout(x), down.to(y.dtype))
        y = torch.addmm(as_rows(y), as_rows(low), up.to(y.dtype).t(), alpha=scale).view(y.shape)
    return y
