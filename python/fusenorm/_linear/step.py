"""Linear maps of one input, with their LoRA adapters, as one step of autograd.

    y = x W^T + b + scale * (x A^T) B^T      for each map, where the As of all maps are one matrix

The products are PyTorch's. What this saves is the passes between them: they accumulate the input's
gradient and the adapters' results themselves, write float32 gradients under autocast without a
cast, and compute their input again in backward where that is cheaper than keeping it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusenorm._dispatch.steering import unsteered
from fusenorm._ops.products.sums import sum_of_products
from fusenorm._torch import internals
from fusenorm._torch.internals import is_dynamo_compiling


class Recipe(NamedTuple):
    """How to compute an input. With `pull_back`, it stands for an input that is not computed yet.

    `pull_back(gradient, *sources)` returns the sources' gradients and then the input itself.
    """

    function: Callable[..., Tensor]
    sources: tuple[Any, ...]
    pull_back: Callable[..., tuple[Tensor, ...]] | None = None


class _Parameters(NamedTuple):
    """With None for what a map lacks."""

    weights: Sequence[Any]
    biases: Sequence[Any]
    downs: Sequence[Any]
    ups: Sequence[Any]

    @staticmethod
    def of(flat: Sequence[Any]) -> "_Parameters":
        return _Parameters(flat[::4], flat[1::4], flat[2::4], flat[3::4])

    def matrices(self, dtype: torch.dtype) -> list[Any]:
        """In the products' dtype: the As as one, the weights, and then the Bs."""
        downs = [down for down in self.downs if down is not None]
        if len(downs) < 2 or torch.is_grad_enabled() or is_dynamo_compiling():
            down = None if not downs else downs[0] if len(downs) == 1 else torch.cat(downs)
            return [cast(matrix, dtype) for matrix in (down, *self.weights, *self.ups)]
        # One kernel for them all: the host's time bounds a forward pass with adapters.
        ranks, sources = (
            [down.shape[0] for down in downs],
            [up for up in self.ups if up is not None],
        )
        down = downs[0].new_empty((sum(ranks), downs[0].shape[1]), dtype=dtype)
        ups = [up if up is None else torch.empty_like(up, dtype=dtype) for up in self.ups]
        targets = [*down.split_with_sizes(ranks), *[up for up in ups if up is not None]]
        torch._foreach_copy_(targets, downs + sources)
        return [down, *[cast(weight, dtype) for weight in self.weights], *ups]


def run(dtype: torch.dtype, scale: float, recipe: Any, x: Any, flat: list[Any]) -> Sequence[Tensor]:
    """`flat` is W, b, A and B of each map in turn. x may be the recipe, if that has `pull_back`."""
    if not torch.is_grad_enabled():
        return _multiplied(x, _Parameters.of(flat), dtype, scale)[0]
    inputs = x.sources if x is recipe else (x, None)
    apply: Any = Products.apply if is_dynamo_compiling() else _apply
    return apply(dtype, scale, recipe, *inputs, *flat)  # type: ignore[no-any-return]


def _multiplied(
    x: Tensor, parameters: _Parameters, dtype: torch.dtype, scale: float
) -> tuple[list[Tensor], Any, list[Any]]:
    """The results, `scale * x A^T`, and the matrices that were used."""
    count = len(parameters.weights)
    down, *others = matrices = parameters.matrices(dtype)
    weights, ups, rows = others[:count], others[count:], as_rows(x)
    low = None if down is None else _scaled_product(rows, down.t(), scale)
    results, leading = [], x.shape[:-1]
    for weight, bias, up, part in zip(
        weights, parameters.biases, ups, _parts(low, ups, 1), strict=True
    ):
        bias = cast(bias, dtype)
        if up is None and bias is None:
            results.append(functional.linear(x, weight))
            continue
        if up is None:
            y = functional.linear(rows, weight, bias)
        elif is_dynamo_compiling():
            y = sum_of_products([part, rows], [up.t(), weight.t()])
            y = y if bias is None else y + bias
        else:
            # The small product goes first, since the large one hides reading it back.
            y = functional.linear(part, up, bias).addmm_(rows, weight.t())
        y = y.view(*leading, y.shape[-1])
        # An autograd function's result may be changed in place only if it is no view.
        results.append(y if is_dynamo_compiling() else y.data)
    return results, low, matrices


class Products(torch.autograd.Function):
    """Takes x and None, or the two sources of a recipe with `pull_back`; then W, b, A, B, W, ..."""

    @staticmethod
    def forward(
        ctx: Any, dtype: torch.dtype, scale: float, recipe: Any, x: Tensor, second: Any, *flat: Any
    ) -> tuple[Tensor, ...]:
        if recipe is not None and recipe.pull_back is not None:
            x = recipe.function(x, second)
        parameters = _Parameters.of(flat)
        results, low, matrices = _multiplied(x, parameters, dtype, scale)
        keeps = any(matrix is not None and matrix.requires_grad for matrix in flat[::2])
        sources = () if not keeps else (x,) if recipe is None else recipe.sources
        made = low is not None or any(weight.dtype != dtype for weight in parameters.weights)
        matrices = matrices if made else []
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(low, *flat, *matrices, *sources)
        ctx.recipe = (
            Recipe(recipe.function, (), recipe.pull_back) if keeps and recipe is not None else None
        )
        ctx.settings = dtype, scale, x.shape, len(results), len(matrices)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        dtype, scale, shape, count, made = ctx.settings
        low, *saved = ctx.saved_tensors
        parameters, rest = _Parameters.of(saved[: 4 * count]), saved[4 * count :]
        # A second derivative needs everything from the parameters again, with its history.
        anew = torch.is_grad_enabled()
        down, *others = parameters.matrices(dtype) if anew or not made else rest[:made]
        weights, ups = others[:count], others[count:]
        dys = {index: as_rows(dy) for index, dy in enumerate(gradients) if dy is not None}
        if not dys:
            return (None,) * len(ctx.needs_input_grad)

        dx, dlow = None, None if down is None else _low_gradient(dys, ups, scale)
        if ctx.needs_input_grad[3] or ctx.needs_input_grad[4]:
            left, right = list(dys.values()), [weights[index] for index in dys]
            if dlow is not None:
                left, right = [dlow, *left], [down, *right]
            dx = sum_of_products(left, right).view(shape)
        rows, dinputs = _input(ctx.recipe, rest[made:], dx)
        if anew and low is not None and rows is not None:
            low = rows @ down.t() * scale

        wanted = _Parameters.of(ctx.needs_input_grad[5:])
        downs = [matrix for matrix in parameters.downs if matrix is not None]
        ddown = _gradient(dlow, rows, downs[0]) if any(wanted.downs) else None
        lows, ddowns = _parts(low, ups, 1), _parts(ddown, ups, 0)
        found: list[Any] = [None] * (4 * count)
        for i, dy in dys.items():
            found[4 * i : 4 * i + 4] = [
                _gradient(dy, rows, parameters.weights[i]) if wanted.weights[i] else None,
                dy.sum(0) if wanted.biases[i] else None,
                ddowns[i] if wanted.downs[i] else None,
                _gradient(dy, lows[i], parameters.ups[i]) if wanted.ups[i] else None,
            ]
        return None, None, None, *dinputs, *found


_apply = internals.direct_apply(Products)


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)


def _input(recipe: Any, sources: Sequence[Any], dx: Any) -> tuple[Any, tuple[Any, Any]]:
    """Its rows if they are needed, and the gradients of the step's two inputs."""
    if recipe is None:
        return as_rows(sources[0]) if sources else None, (dx, None)
    with unsteered():
        if recipe.pull_back is None:
            return as_rows(recipe.function(*sources)), (dx, None)
        *pulled, x = recipe.pull_back(dx, *sources)
    return as_rows(x), (pulled[0], pulled[1] if pulled[1:] else None)


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    if scale == 1 or is_dynamo_compiling():  # the compiler may take an `addmm` apart
        return torch.mm(left, right) if scale == 1 else torch.mm(left, right) * scale
    return torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scale)


def _gradient(left: Any, right: Any, parameter: Tensor) -> Any:
    """`left.T @ right`. A GPU's product can write it in float32."""
    widens = left.is_cuda and parameter.dtype == torch.float32 != left.dtype
    if widens and not (
        is_dynamo_compiling() or torch.is_grad_enabled() or internals.is_autocast(left)
    ):
        return torch.mm(left.t(), right, out_dtype=torch.float32)
    return left.t() @ right


def _parts(joined: Any, ups: Sequence[Tensor | None], dim: int) -> list[Any]:
    """One for each map, of a tensor that has the ranks of all adapters side by side."""
    if joined is None:
        return [None] * len(ups)
    ranks = [up.shape[1] for up in ups if up is not None]
    parts = iter(joined.split_with_sizes(ranks, dim) if len(ranks) > 1 else [joined])
    return [None if up is None else next(parts) for up in ups]


def _low_gradient(dys: dict[int, Tensor], ups: Sequence[Any], scale: float) -> Tensor:
    like = next(iter(dys.values()))
    parts = [
        _scaled_product(dys[i], up, scale) if i in dys else like.new_zeros(len(like), up.shape[1])
        for i, up in enumerate(ups)
        if up is not None
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
