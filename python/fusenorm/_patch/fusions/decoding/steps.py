"""One decoding step as a function of tensors, and the states of the model that its graphs need."""

import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from fusenorm._dispatch import steering
from fusenorm._graphs import Refusal
from fusenorm._graphs.passes import Call
from fusenorm._linear import few
from fusenorm._patch.fusions.decoding import encoders, pairs, standins
from fusenorm._patch.fusions.decoding.caches import Places, Shape
from fusenorm._patch.fusions.graphs import layers
from fusenorm._patch.fusions.mixer.gates import OTHER_USE
from fusenorm._patch.runtime import copies, guards

Forward = Callable[..., Any]
_HOOKS = operator.attrgetter("_forward_hooks")


class Step(NamedTuple):
    """The arguments but for the cache and the mask, whose tensors grow."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    cache: str  # the keyword
    mask: Any  # the dtype, if there is one
    encoded: encoders.Encoded | None = None


class Result(NamedTuple):
    kind: Any  # a tuple, or a `ModelOutput`
    fields: dict[Any, object]
    given: dict[Any, int]  # the fields that are arguments, and None until they get the real ones

    def with_given(self, *real: object) -> object:
        """Those are the cache, and the encoder's states."""
        fields = self.fields | {name: real[place] for name, place in self.given.items()}
        return tuple(fields.values()) if self.kind is tuple else self.kind(**fields)


def mask_name(has_encoder: bool) -> str:
    return "decoder_attention_mask" if has_encoder else "attention_mask"


def function_of(
    model: Module, forward: Forward, shape: Shape, bound: pairs.Bound, _: Mapping[int, Tensor]
) -> Callable[[tuple[Step, Places]], tuple[Result, None]]:
    made = copies.as_it_stands(model, lambda weight: weight)
    return functools.partial(run, made, forward, shape, bound)


def run(
    model: Module, forward: Forward, shape: Shape, bound: pairs.Bound, given: tuple[Step, Places]
) -> tuple[Result, None]:
    """It may fail or be repeated, unless its table leads to a hybrid's states."""
    step, places = given
    cache: standins.Cache | pairs.Pair
    if step.encoded is None:
        cache = standins.Cache(shape, places)
        kwargs, own = step.kwargs | {step.cache: cache}, {id(cache): 0}
    else:
        cache = pairs.Pair(shape, places, step.encoded, bound)
        kwargs = step.kwargs | cache.arguments | {step.cache: cache}
        own = {id(cache): 0, id(cache.states): 1}
    if step.mask is not None:
        like = places.starts.new_empty((shape.rows, 0), dtype=step.mask)
        kwargs[mask_name(step.encoded is not None)] = standins.Sealed.of(like, standins.OWN_MASK)
    with few.switched_on():
        output = forward(model, *step.args, **kwargs)
    cache.require_written()
    fields = dict(enumerate(output) if type(output) is tuple else output.items())
    found = {name: own[id(value)] for name, value in fields.items() if id(value) in own}
    return Result(type(output), fields | dict.fromkeys(found), found), None


def try_out(call: Call, given: tuple[Step, Places]) -> None:
    """Raises Refusal if the step would stop halfway."""
    try:
        with steering.unsteered():
            call.function({})(given)
    except (TypeError, AttributeError) as error:  # from a use of a gate that is only described
        raise Refusal(OTHER_USE) from error


class State(layers.State):
    """Of a whole model. Its own hooks and wrappers run around a step, and so do not matter.

    GRPO switches checkpointing off and on again around each `generate`, which must cost no graph.
    """

    IGNORED = (
        "_forward_hooks",
        layers.CHECKPOINT,
        "_require_grads_hook",
        "_require_grads_hooks",
        "generation_config",
    )

    def __init__(self, layer: Module) -> None:
        super().__init__(layer)
        self.tried: set[object] = set()  # the sizes of a hybrid's step that have had a dry run

    def _obstacle_in(self, layer: Module) -> str:
        parts = list(layer.modules())[1:]
        self._parts = list(map(weakref.ref, parts))
        self._is_hooked = self._has_hooks()
        early = any(part._forward_pre_hooks for part in parts)
        return layers.HOOKED if self._is_hooked or early else layers.obstacle(parts)

    def holds(self) -> bool:
        return super().holds() and self._has_hooks() == self._is_hooked

    def _has_hooks(self) -> bool:
        for hooks in filter(None, map(_HOOKS, map(weakref.ref.__call__, self._parts))):
            if not all(
                guards.is_idle(hook) or guards.only_asks_for_gradients(hook)
                for hook in hooks.values()
            ):
                return True
        return False
