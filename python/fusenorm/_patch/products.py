"""What linear layers compute, and which way of computing several of one input costs least."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, functional
from torch.utils.weak import WeakIdKeyDictionary

from fusenorm._base import checkpoints, internals
from fusenorm._base.checkpoints import as_in_forward
from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._base.internals import is_dynamo_compiling
from fusenorm._dispatch.steering import thread
from fusenorm._patch import forward, product_step
from fusenorm._patch.product_step import Recipe, as_rows

# Other code may have replaced it before this module was loaded.
_LINEAR = Linear.forward if Linear.forward.__globals__["__name__"] == Linear.__module__ else False


class Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float
    dropout: Any


class Product(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapters: tuple[Adapter, ...] = ()


_recipes = WeakIdKeyDictionary()


def is_linear(layer: Any) -> bool:
    """Whether calling it runs `torch.nn.Linear`'s code and nothing else."""
    if getattr(type(layer), "forward", None) is not _LINEAR or "forward" in layer.__dict__:
        return False
    return not forward.has_hooks(layer)


def is_ordinary(tensor: Any) -> bool:
    return tensor is None or type(tensor) in (Tensor, internals.Parameter)


def may_recompute(sources: Sequence[Tensor | None]) -> bool:
    if not internals.needs_gradient(sources) or is_dynamo_compiling() or thread.priorities:
        return False
    # A checkpoint keeps nothing anyway, and can skip a last product only if that is PyTorch's own.
    return not (checkpoints.is_checkpointed() or internals.is_observed())


def note_recipe(y: Tensor, function: Callable[..., Tensor], sources: tuple[Any, ...]) -> Tensor:
    """Let products of y keep the sources, which y's own backward pass keeps already."""
    if may_recompute(sources):
        _recipes[y] = y._version, Recipe(function, sources)
    return y


def settle(x: Any) -> Any:
    return x.function(*x.sources) if type(x) is Recipe else x


def multiply(x: Any, products: Sequence[Product]) -> list[Tensor]:
    """Each product's result; or none, with nothing run, for tensors that we do not take."""
    first = x.sources[0] if type(x) is Recipe else x
    autocast = internals.is_autocast(first)
    dtype = torch.get_autocast_dtype(first.device.type) if autocast else first.dtype
    adapters = [adapter for product in products for adapter in product.adapters]
    tensors = [t for product in products for t in product[:2]]
    low_rank = [t for adapter in adapters for t in adapter[:2]]
    if not _takes([first, *tensors], low_rank, dtype, autocast):
        return []
    if is_dynamo_compiling() and (adapters or autocast or len(products) == 1):
        return []  # the compiler fuses those casts and sums itself

    folds = _can_fold(products, adapters)
    keeps = internals.needs_gradient([*tensors[::2], *(low_rank[::2] if folds else ())])
    recipe = x if type(x) is Recipe else None
    if recipe is None or not keeps or first.dtype != dtype or (adapters and not folds):
        x = settle(x).to(dtype)
        recipe = _recipe_of(x) if keeps else None
    shares = len(products) > 1 and internals.needs_gradient([first])
    widens = autocast and keeps and first.is_cuda and not checkpoints.is_checkpointed()
    # A mode may keep a product's result, which must then not be changed in place.
    if not (folds or shares or widens or recipe) or (
        not is_dynamo_compiling() and as_in_forward(internals.is_observed())
    ):
        return [_adapted(functional.linear(x, *p[:2]), x, p.adapters) for p in products]

    inputs = x.sources if type(x) is Recipe else (x, None)
    folded = [p.adapters[0][:2] if folds and p.adapters else (None, None) for p in products]
    flat = [t for p, pair in zip(products, folded, strict=True) for t in (*p[:2], *pair)]
    results = product_step.apply(dtype, adapters[0].scale if folds else 1.0, recipe, *inputs, *flat)
    pairs = zip(results, products, strict=True)
    return [y if folds else _adapted(y, x, product.adapters) for y, product in pairs]


def _recipe_of(x: Tensor) -> Any:
    version, recipe = (None, None) if is_dynamo_compiling() else _recipes.get(x, (None, None))
    return recipe if recipe is not None and version == x._version else None


def _takes(tensors: list[Any], low_rank: list[Tensor], dtype: torch.dtype, autocast: bool) -> bool:
    for tensor in tensors:
        if tensor is not None and not (
            is_ordinary(tensor)
            and tensor.layout is torch.strided
            and (tensor.dtype in FLOAT_DTYPES if autocast else tensor.dtype == dtype)
        ):
            return False
    # bfloat16 has float32's range. In float16 an adapter's gradients need autocast's loss scaling.
    narrows = autocast or dtype == torch.bfloat16
    return tensors[0].dim() > 0 and all(
        is_ordinary(t) and (t.dtype == dtype or (narrows and t.dtype in FLOAT_DTYPES))
        for t in low_rank
    )


def _can_fold(products: Sequence[Product], adapters: list[Adapter]) -> bool:
    """Whether the adapters' first products can be one."""
    alike = all(a.dropout is None and a.scale == adapters[0].scale for a in adapters)
    return bool(adapters) and alike and all(len(product.adapters) <= 1 for product in products)


def _adapted(y: Tensor, x: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    for down, up, scale, dropout in adapters:
        low = functional.linear(x if dropout is None else dropout(x), down.to(y.dtype))
        y = torch.addmm(as_rows(y), as_rows(low), up.to(y.dtype).t(), alpha=scale).view(y.shape)
    return y
