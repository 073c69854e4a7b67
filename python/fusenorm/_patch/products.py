"""Linear maps of one input, with their LoRA adapters, as one step of autograd.

The products are PyTorch's. What this saves is the passes between them: they accumulate the input's
gradient and the adapters' results themselves, write float32 gradients under autocast without a
cast, and compute their input again in backward where that is cheaper than keeping it.
"""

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
from fusenorm._dispatch.steering import thread, unsteered
from fusenorm._ops.products import sum_of_products
from fusenorm._patch import forward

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


class Recipe(NamedTuple):
    """How to compute an input. With `pull_back`, it stands for an input that is not computed yet.

    `pull_back(gradient, *sources)` returns the sources' gradients and then the input itself.
    """

    function: Callable[..., Tensor]
    sources: tuple[Any, ...]
    pull_back: Callable[..., tuple[Tensor, ...]] | None = None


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

    keeps = internals.needs_gradient([*tensors[::2], *low_rank[::2]])
    if type(x) is Recipe and not (keeps and first.dtype == dtype and _can_fold(adapters)):
        x = settle(x)
    recipe = x if type(x) is Recipe else None
    if recipe is None:
        x = x.to(dtype)
        if keeps and not is_dynamo_compiling():
            version, recipe = _recipes.get(x, (None, None))
            recipe = recipe if version == x._version else None

    if not is_dynamo_compiling() and as_in_forward(internals.is_observed()):
        # A mode may keep a product's result, which must then not be changed in place.
        return [_adapted(functional.linear(x, *p[:2]), x, p.adapters) for p in products]
    folds = (
        bool(adapters)
        and _can_fold(adapters)
        and len(adapters) == sum(bool(p.adapters) for p in products)
    )
    shares = len(products) > 1 and internals.needs_gradient([first])
    widens = autocast and keeps and first.is_cuda and not checkpoints.is_checkpointed()
    if not (folds or shares or widens or recipe):
        return [_adapted(functional.linear(x, *p[:2]), x, p.adapters) for p in products]

    parameters = [
        tensor
        for p in products
        for tensor in (*p[:2], *(p.adapters[0][:2] if folds and p.adapters else (None, None)))
    ]
    scale = adapters[0].scale if folds else 1.0
    inputs = recipe.sources if type(x) is Recipe else (x, None)  # type: ignore[union-attr]
    apply = Products.apply if is_dynamo_compiling() else _apply
    results = apply(dtype, scale, recipe, *inputs, *parameters)
    return [
        y if folds else _adapted(y, x, p.adapters) for y, p in zip(results, products, strict=True)
    ]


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


def _can_fold(adapters: list[Adapter]) -> bool:
    return all(a.dropout is None and a.scale == adapters[0].scale for a in adapters)


def _adapted(y: Tensor, x: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    for down, up, scale, dropout in adapters:
        low = functional.linear(x if dropout is None else dropout(x), down.to(y.dtype))
        y = torch.addmm(_rows(y), _rows(low), up.to(y.dtype).t(), alpha=scale).view(y.shape)
    return y


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _cast(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [t if t is None or t.dtype == dtype else t.to(dtype) for t in tensors]


def _narrowed(parameters: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """The adapters' first matrices as one, then the weights, then their second matrices."""
    downs = [down for down in parameters[2::4] if down is not None]
    down = None if not downs else downs[0] if len(downs) == 1 else torch.cat(downs)
    return _cast([down, *parameters[::4], *parameters[3::4]], dtype)


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scale)


def _gradient(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left.T @ right`, for a parameter of this dtype."""
    if left.is_cuda and dtype == torch.float32 != left.dtype and not torch.is_grad_enabled():
        return torch.mm(left.t(), right, out_dtype=dtype)
    return left.t() @ right


def _parts(joined: Any, ups: Sequence[Tensor | None], dim: int) -> list[Any]:
    """One for each product, from a tensor that has the ranks of all adapters side by side."""
    parts = [] if joined is None else joined.split([u.shape[1] for u in ups if u is not None], dim)
    remaining = iter(parts)
    return [None if up is None or joined is None else next(remaining) for up in ups]


class Products(torch.autograd.Function):
    """Takes x and None, or a recipe's two sources; then each weight, bias and adapter's matrices."""

    @staticmethod
    def forward(
        ctx: Any,
        dtype: torch.dtype,
        scale: float,
        recipe: Any,
        x: Tensor,
        second: Any,
        *parameters: Any,
    ) -> tuple[Tensor, ...]:
        count = len(parameters) // 4
        if recipe is not None and recipe.pull_back is not None:
            x = recipe.function(x, second)
        down, *narrow = _narrowed(parameters, dtype)
        weights, ups, biases = narrow[:count], narrow[count:], _cast(parameters[1::4], dtype)
        rows = None if down is None else _rows(x)
        low = None if rows is None else _scaled_product(rows, down.t(), scale)
        results = []
        for weight, bias, up, part in zip(weights, biases, ups, _parts(low, ups, 1), strict=True):
            if up is None:
                results.append(functional.linear(x, weight, bias))
                continue
            # The small product goes first: the large one reads it back at almost no cost.
            y = functional.linear(part, up, bias).addmm_(rows, weight.t())  # type: ignore[arg-type]
            results.append(internals.reshaped(y, (*x.shape[:-1], y.shape[-1])))

        keeps = any(p is not None and p.requires_grad for p in parameters[::2])
        sources = () if not keeps else (x,) if recipe is None else recipe.sources
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        cast = (
            []
            if all(p is None or p.dtype == dtype for p in parameters) and down is None
            else [down, *narrow]
        )
        ctx.save_for_backward(*parameters, low, *cast, *sources)
        ctx.recipe = None if recipe is None else recipe._replace(sources=())
        ctx.settings = dtype, scale, x.shape, count, len(cast)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (dtype, scale, shape, count, casts), saved, recipe = (
            ctx.settings,
            ctx.saved_tensors,
            ctx.recipe,
        )
        parameters, low, rest = saved[: 4 * count], saved[4 * count], saved[4 * count + 1 :]
        # For a second derivative, all must come from the parameters again, with its history.
        again = torch.is_grad_enabled() or not casts
        down, *narrow = _narrowed(parameters, dtype) if again else rest[:casts]
        weights, ups, sources = narrow[:count], narrow[count:], rest[casts:]
        wanted = ctx.needs_input_grad
        dys = {index: _rows(dy) for index, dy in enumerate(gradients) if dy is not None}
        found: list[Any] = [None] * len(wanted)
        if not dys:
            return tuple(found)

        left, right = list(dys.values()), [weights[index] for index in dys]
        dlow = None if down is None else _low_gradient(dys, ups, scale)
        if wanted[3] or wanted[4]:
            if dlow is not None:
                left, right = [dlow, *left], [down, *right]
            found[3] = sum_of_products(left, right).view(shape)
        x = sources[0] if sources else None
        if recipe is not None:
            with unsteered():
                if recipe.pull_back is None:
                    x = recipe.function(*sources)
                else:
                    *pulled, x = recipe.pull_back(found[3], *sources)
                    found[3 : 3 + len(pulled)] = pulled
        rows = None if x is None else _rows(x)
        if low is not None and rows is not None and torch.is_grad_enabled():
            low = rows @ down.t() * scale

        downs = [p for p in parameters[2::4] if p is not None]
        ddown = _gradient(dlow, rows, downs[0].dtype) if any(wanted[7::4]) else None
        lows, ddowns = _parts(low, ups, 1), _parts(ddown, ups, 0)
        for index, dy in dys.items():
            at = 5 + 4 * index
            if wanted[at]:
                found[at] = _gradient(dy, rows, parameters[4 * index].dtype)
            if wanted[at + 1]:
                found[at + 1] = dy.sum(0)
            if wanted[at + 2]:
                found[at + 2] = ddowns[index]
            if wanted[at + 3]:
                found[at + 3] = _gradient(dy, lows[index], parameters[4 * index + 3].dtype)
        return tuple(found)


def _low_gradient(dys: dict[int, Tensor], ups: Sequence[Any], scale: float) -> Tensor:
    like = next(iter(dys.values()))
    parts = [
        _scaled_product(dys[i], up, scale) if i in dys else like.new_zeros(len(like), up.shape[1])
        for i, up in enumerate(ups)
        if up is not None
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


_apply = internals.direct_apply(Products)
