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
from fusenorm._patch.fusions.decoding import standins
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


class Result(NamedTuple):
    kind: Any  # a tuple, or a `ModelOutput`
    fields: dict[Any, object]
    caches: tuple[Any, ...]  # the fields that are the cache, and None until they get the real one

    def with_cache(self, cache: object) -> object:
        fields = self.fields | dict.fromkeys(self.caches, cache)
        return tuple(fields.values()) if self.kind is tuple else self.kind(**fields)


def function_of(
    model: Module, forward: Forward, shape: Shape, _: Mapping[int, Tensor]
) -> Callable[[tuple[Step, Places]], tuple[Result, None]]:
    return functools.partial(run, copies.as_it_stands(model, lambda weight: weight), forward, shape)


def run(
    model: Module, forward: Forward, shape: Shape, given: tuple[Step, Places]
) -> tuple[Result, None]:
    """It may fail or be repeated, unless its table leads to a hybrid's states."""
    step, places = given
    cache = standins.Cache(shape, places)
    kwargs = step.kwargs | {step.cache: cache}
    if step.mask is not None:
        like = places.starts.new_empty((shape.rows, 0), dtype=step.mask)
        kwargs["attention_mask"] = standins.Sealed.of(like, "they compute with their mask")
    with few.switched_on():
        output = forward(model, *step.args, **kwargs)
    cache.require_written()
    fields = dict(enumerate(output) if type(output) is tuple else output.items())
    caches = tuple([name for name, value in fields.items() if value is cache])
    return Result(type(output), fields | dict.fromkeys(caches), caches), None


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
