"""The autograd function of linear layers that have one input.

    y = x W^T + b + scale * (dropout(x) A^T) B^T      for each layer and its LoRA adapter

The matmuls are PyTorch's, in the step's dtype or in FP8. What this saves is the passes between
them: they accumulate the input's gradient and the adapters' results themselves, write float32
gradients under autocast without a cast, and compute their input again in backward where that is
cheaper than keeping it. A 4-bit W is dequantised for each of its matmuls, and never kept.

The layers are computed together, but each gets its own node in the graph, as it would in PyTorch.
So a layer that is not in the loss takes no part in the backward pass.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusenorm._base.formats import Quantized
from fusenorm._dispatch.steering import unsteered
from fusenorm._linear import accumulation, adapters, casts, handover, matmuls, narrow, sharing
from fusenorm._linear.adapters import Dropped, Memo
from fusenorm._linear.matmuls import Layer, as_rows, cast
from fusenorm._linear.sharing import InputGradient, Siblings, TracedInputGradient
from fusenorm._ops.products import fp8
from fusenorm._ops.products.four_bit import FourBit
from fusenorm._torch import internals
from fusenorm._torch.internals import is_dynamo_compiling


class Recipe(NamedTuple):
    """How to compute an input. With `pull_back`, it stands for an input that is not computed yet.

    `pull_back(gradient, *sources)` returns the sources' gradients and then the input itself.
    With `gating`, the function is that kind of gated activation of two sources, and nothing more.
    """

    function: Callable[..., Tensor]
    sources: tuple[Any, ...]
    pull_back: Callable[..., tuple[Tensor, ...]] | None = None
    gating: int | None = None


class Step(NamedTuple):
    """The ways in which one call differs from another."""

    dtype: torch.dtype  # of the matmuls
    scale: float | None = None  # without one, each layer brings `scale * x A^T` in place of A
    recipe: Recipe | None = None  # its sources are kept in place of x
    quantized: Quantized | None = None  # x in FP8, in which W's three matmuls then run
    pieces: Sequence[Tensor] = ()  # a lone layer's W is these, joined. They are kept in its place
    dropped: Sequence[Dropped | None] = ()  # if any adapter has dropout: for each layer, its input
    memo: Memo | None = None  # inside a checkpoint
    watched: bool = False  # by a mode, which may keep a matmul's result, so none is overwritten
    by_rows: bool = False  # W's three matmuls run in FP8 with row scales, as narrow.py has them


# A layer's result, what its backward pass needs apart from tensors, and what it saves. `_computed`
# writes them and `_gradients` reads them. They are plain tuples, since the host bounds a step.
_Computed = tuple[Tensor, tuple[Any, ...], tuple[Any, ...]]
_Gradients = tuple[Tensor | None, ...]
_Postponed = list[Callable[[], Tensor]]


def run(step: Step, x: Tensor | Recipe, layers: Sequence[Layer]) -> Sequence[Tensor]:
    """Each layer's result. For a lone layer, x may be the step's recipe if that has `pull_back`."""
    first, second = x.sources if isinstance(x, Recipe) else (x, None)
    if not torch.is_grad_enabled():
        return [y for y, _, _ in _computed(step, first, second, layers, False)]
    if is_dynamo_compiling():
        flat = [tensor for layer in layers for tensor in layer]
        return _Traced.apply(step, first, second, *flat)  # type: ignore[no-any-return, no-untyped-call]
    siblings = Siblings() if len(layers) > 1 and first.requires_grad else None
    edges = layers
    if siblings is not None and step.scale is not None and not step.dropped:
        edges = _with_late_gradients(layers)
    # A checkpoint stops its recomputation as soon as the last tensor is saved, which for an
    # autograd function is after its `forward`. So there the large matmuls come after the nodes.
    postponed: _Postponed | None = [] if step.memo and step.memo.passes > 1 else None
    call: tuple[object, ...] = step, layers, [], siblings, postponed
    results = [_apply(call, first, second, *layer) for layer in edges]
    if postponed:
        with torch.no_grad():
            for y, compute in zip(results, postponed, strict=True):
                y.data = compute()
    return results


def _with_late_gradients(layers: Sequence[Layer]) -> Sequence[Layer]:
    trained = [down is not None and down.requires_grad for _, _, down, _ in layers]
    if sum(trained) < 2:
        return layers
    return [
        (weight, bias, sharing.with_late_gradient(down) if trains else down, up)
        for (weight, bias, down, up), trains in zip(layers, trained, strict=True)
    ]


class FusedLinear(torch.autograd.Function):
    """One layer. It takes x and None, or the two sources of a recipe with `pull_back`."""

    @staticmethod
    def forward(ctx: Any, call: Any, x: Tensor, second: Tensor | None, *layer: Any) -> Tensor:
        step, layers, waiting, siblings, postponed = call
        if not waiting:  # the first layer computes them all
            waiting += _computed(step, x, second, layers, True, postponed)
        down = layer[2]
        is_late = down is not layers[-len(waiting)][2]
        ctx.late = down.grad_fn if is_late else None
        computed: _Computed = waiting.pop(0)
        y, ctx.notes, saved = computed
        ctx.siblings = siblings
        ctx.large = layer[0] if accumulation.is_large(x, layer[0]) else None
        if siblings is not None:
            siblings.nodes.append(weakref.ref(ctx))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> _Gradients:
        siblings = ctx.siblings
        dx = InputGradient(1) if siblings is None else siblings.gradient_for(ctx)
        return _gradients(
            dy, dx, ctx.needs_input_grad, ctx.notes, ctx.saved_tensors, ctx.late, ctx.large, ctx
        )


_apply = internals.direct_apply(FusedLinear)
handover.equip(FusedLinear)


class _Traced(torch.autograd.Function):
    """All the layers, for `torch.compile`, whose whole graph is one node anyway."""

    @staticmethod
    def forward(ctx: Any, step: Step, x: Tensor, second: Tensor | None, *flat: Any) -> _Gradients:
        layers = [flat[start : start + 4] for start in range(0, len(flat), 4)]
        computed = _computed(step, x, second, layers, True)
        ctx.notes = [(notes, len(saved)) for _, notes, saved in computed]
        ctx.save_for_backward(*[tensor for _, _, saved in computed for tensor in saved])
        return tuple([y for y, _, _ in computed])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> _Gradients:
        dx, saved, wanted = TracedInputGradient(len(dys)), ctx.saved_tensors, ctx.needs_input_grad
        parameters: _Gradients = ()
        for dy, (notes, count) in zip(dys, ctx.notes, strict=True):
            own = *wanted[:3], *wanted[3 + len(parameters) :][:4]
            found = _gradients(dy, dx, own, notes, saved[:count])
            saved, parameters = saved[count:], parameters + found[3:]
        return found[:3] + parameters


def _computed(
    step: Step,
    x: Tensor,
    second: Tensor | None,
    layers: Sequence[Layer],
    trains: bool,
    postponed: _Postponed | None = None,
) -> list[_Computed]:
    """With `postponed`, the results have no values yet: it gets a function for each."""
    dtype, scale, recipe, quantized, pieces, dropped, memo, watched, by_rows = step
    keeps_weight = not pieces and (x.requires_grad or (second is not None and second.requires_grad))
    sources, narrowed, narrow_notes = (x,), None, None
    if recipe is not None:
        if by_rows and recipe.gating is not None and second is not None and layers[0][3] is None:
            narrowed = narrow.gated_input(x, second, recipe.gating)
        elif recipe.pull_back is not None:
            x = recipe.function(x, second)
        sources, recipe = recipe.sources, Recipe(recipe.function, (), recipe.pull_back)
    shape, rows = x.shape, None
    common = dtype, scale, recipe, quantized is not None, len(pieces), shape
    project = adapters.projected if memo is None else memo.projected
    projected = iter(
        () if scale is None else project(rows := as_rows(x), layers, dtype, scale, dropped)
    )
    if by_rows and narrowed is None:
        rows, free = as_rows(x) if rows is None else rows, not (recipe is None and memo is None)
        narrowed = narrow.input_of(x, rows, layers, trains, free)
        sources = sources if narrowed.transposed is None else (narrowed.transposed,)
    computed: list[_Computed] = []
    for weight, bias, down, up in layers:
        saved: tuple[object, ...]
        if isinstance(weight, FourBit):
            keeps_input, packed, saved = False, weight, (None, None)
        elif narrowed is not None:
            keeps_input, packed = weight.requires_grad, None
            weight_rows, weight_scale = narrow.weight_of(weight, dtype, trains and keeps_weight)
            narrow_notes = narrow.Notes(
                weight.dtype, narrowed.transposed is not None, narrowed.gating
            )
            saved = weight_scale, narrowed.column_scale, weight if keeps_weight else None, None
        else:
            keeps_input, packed, own = weight.requires_grad, None, weight
            weight = own if own.dtype == dtype else _cast(x, own, dtype, memo, trains)
            # A parameter is kept beside its copy for a second derivative, which needs its history.
            own_weight = own if keeps_input and own is not weight and not pieces else None
            saved = weight if keeps_weight else None, own_weight
        low = cast_up = start = factor = None
        if down is not None and up is not None:
            own_input = dropped[len(computed)] if dropped else None
            if scale is None:
                low, cast_up, down, downs = down, cast(up, dtype), None, None
            else:
                low, downs, start, cast_up = next(projected)
                keeps_input = keeps_input or (down.requires_grad and own_input is None)
            own_down, own_up = None if down is downs else down, None if up is cast_up else up
            saved += low, downs, own_down, cast_up, own_up
            if own_input is not None:
                saved, factor = (*saved, own_input.x, own_input.mask), own_input.factor
        output: Callable[..., Tensor] = _output
        operands: tuple[object, ...] = step, x, rows, weight, bias, low, cast_up, trains
        if narrowed is not None:
            output = narrow.output
            operands = narrowed.rows, weight_rows, shape, dtype, bias, low, cast_up, watched
        if postponed is None:
            y = output(*operands)
        else:
            postponed.append(functools.partial(output, *operands))
            features = weight.rows if isinstance(weight, FourBit) else weight.shape[0]
            y = x.new_empty_strided((*shape[:-1], features), (0,) * len(shape))
        wide_bias = bias is not None and bias.dtype == torch.float32
        notes = common, packed, up is not None, start, factor, wide_bias, narrow_notes
        computed.append((y, notes, (*saved, *pieces, *(sources if keeps_input else ()))))
    return computed


def _cast(x: Tensor, weight: Tensor, dtype: torch.dtype, memo: Memo | None, trains: bool) -> Tensor:
    may_borrow = trains and not is_dynamo_compiling() and casts.lenders
    if may_borrow and (copy := casts.kept(weight, dtype)) is not None:
        return copy
    return cast(weight, dtype) if memo is None else memo.cast(x, weight, dtype)


def _output(
    step: Step,
    x: Tensor,
    rows: Tensor | None,
    weight: Tensor | FourBit,
    bias: Tensor | None,
    low: Tensor | None,
    up: Tensor | None,
    trains: bool,
) -> Tensor:
    weight = weight.for_output(step.dtype) if isinstance(weight, FourBit) else weight
    if bias is None and up is None and step.quantized is None:
        return functional.linear(x, weight)
    rows, bias = as_rows(x) if rows is None else rows, cast(bias, step.dtype)
    y = matmuls.output(rows, weight, bias, low, up, step.quantized, step.watched)
    if rows is x:
        return y
    y = y.view(*x.shape[:-1], y.shape[1])
    # An autograd function's result may be changed in place only if it is no view.
    return y.data if trains and not is_dynamo_compiling() else y


def _gradients(
    dy: Tensor | None,
    dx: InputGradient,
    wanted: Sequence[bool],
    notes: tuple[Any, ...],
    saved: Sequence[Any],
    late: object = None,
    large: Tensor | None = None,
    node: object = None,
) -> _Gradients:
    """None; those of the step's two inputs, if this layer runs last; and those of W, b, A and B.

    `large` is the parameter W, if accumulation.py is to see to its gradient.
    """
    common, packed, adapted, start, factor, wide_bias, narrowed = notes
    dtype, scale, recipe, in_fp8, pieces, shape = common
    if dy is None:
        return None, dx.finish(shape), *[None] * 5
    _, wants_first, wants_second, wants_weight, wants_bias, wants_down, wants_up = wanted
    if narrowed is not None:
        weight_scale, column_scale, *saved = saved
        known = handover.take(node, dy)
    weight, own_weight, *sources = saved
    dy, wants_dx = as_rows(dy), wants_first or wants_second
    anew = torch.is_grad_enabled()  # a second derivative needs each factor with its history
    if anew and in_fp8:
        raise RuntimeError("a layer that ran under fp8_autocast has no second derivatives")
    if adapted:
        low, down, own_down, up, own_up, *sources = sources
        if anew and own_down is not None:
            down, start = cast(own_down, dtype), None
        dlow = matmuls.scaled(dy, cast(own_up, dtype) if anew and own_up is not None else up, scale)
        if factor is not None:
            dropped, mask, *sources = sources
            if wants_dx:
                dx.add_masked(dlow, down, as_rows(mask), factor)
        elif wants_dx and down is not None:
            dx.add_adapter(dlow, down, start)
    if pieces:
        weight = cast(matmuls.joined(sources[:pieces]), dtype) if wants_dx else None
        own_weight, sources = sources[0], sources[pieces:]
    elif anew and own_weight is not None:
        weight = cast(own_weight, dtype)
    if narrowed is not None:
        columns = narrow.backward(
            dy, known, dx if wants_dx else None, weight, weight_scale, wants_weight
        )
    elif wants_dx and in_fp8:
        dx.add_whole(fp8.input_gradient(dy, weight))
    elif wants_dx:
        dx.add(dy, weight if packed is None else packed.for_gradient(dtype))

    dfirst, dsecond, rows = dx.finish(shape), None, dx.rows
    if narrowed is not None and narrowed.gating is not None and dfirst is not None:
        dfirst, dsecond = narrow.gated_gradients(
            node, dx, dfirst, sources, narrowed.gating, column_scale
        )
    elif sources and rows is None:
        x = sources[0]
        if recipe is not None:
            x, dfirst, dsecond = _input(recipe, sources, dfirst)
        rows = dx.rows = as_rows(x)
    dweight = dbias = ddown = dup = None
    if narrowed is not None and columns is not None:
        dweight = narrow.weight_gradient(columns, dx, narrowed, rows, column_scale)
    elif wants_weight and in_fp8:
        dweight = fp8.weight_gradient(dy, rows)
    elif wants_weight and large is not None:
        dweight = accumulation.gradient(large, dy, rows)
    elif wants_weight:
        dweight = matmuls.outer(dy, rows, own_weight)
    if wants_bias:
        dbias = dy.sum(0, dtype=torch.float32) if wide_bias else dy.sum(0)
    rows = rows if factor is None else as_rows(dropped)  # from here on, the adapter's input
    if wants_down and not (late is not None and sharing.leave_to(late, dx, start)):
        ddown = dlow if down is None else matmuls.outer(dlow, rows, own_down)
    if wants_up:
        low = matmuls.scaled(rows, down.t(), scale) if anew and down is not None else low
        dup = matmuls.outer(dy, low, own_up)
    return None, dfirst, dsecond, dweight, dbias, ddown, dup


def _input(
    recipe: Recipe, sources: Sequence[Tensor], dx: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """x once more, and the gradients of the step's two inputs."""
    with unsteered():
        if recipe.pull_back is None:
            return recipe.function(*sources), dx, None
        *pulled, x = recipe.pull_back(dx, *sources)
    return x, pulled[0], pulled[1] if pulled[1:] else None
