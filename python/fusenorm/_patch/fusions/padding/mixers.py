"""A hybrid layer in the proof. Its mixer's functions get the borders, so tokens may meet there.

The stock model runs those functions over the padding too. Padding after a sequence cannot reach it.
Padding before it leaves no trace only if the mask turns all that enters a state into zeros.
"""

import dataclasses
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._patch.analysis import source
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions.mixer import MASK, forms
from fusenorm._patch.fusions.mixer.sites import Around, Mixes, Proved, Site
from fusenorm._patch.fusions.padding.layout import Layout
from fusenorm._patch.fusions.padding.tokens import Watch
from fusenorm._patch.probing.watch import tensors_in
from fusenorm._patch.runtime.state import offer, patch_of

_STATES = ("initial_state", "initial_states")


@dataclasses.dataclass
class Mixing:
    """What a proof has found of a stack's mixers.

    Attributes:
        sites: Those that it has passed, and that must therefore take the calls.
        fills_padding: Whether padding before a sequence changes a state.
        is_tuned: Whether all the recurrences run on a GPU's tensor cores.
    """

    sites: set[Site] = dataclasses.field(default_factory=set)
    fills_padding: bool = False
    is_tuned: bool = True


def is_mixer(module: Module) -> bool:
    return offer(patch_of(module), Mixes) is not None


def check(found: Mixing, layout: Layout, is_cuda: bool, shows_states: bool) -> None:
    """Raises Mismatch if the mixers need this batch's padding."""
    for site in found.sites:
        if reason := site.obstacle():
            raise Mismatch(reason)
    if layout.has_holes:
        raise Mismatch("a mixer's state runs through the padding in the middle of a row")
    if layout.is_weighted:
        raise Mismatch("a mixer multiplies by its mask, which has other values than 0 and 1")
    if layout.starts_late and found.fills_padding:
        raise Mismatch("a bias carries the padding at the left into a mixer's state")
    if layout.ends_early and shows_states:
        raise Mismatch("the states in its cache run through the padding. Pass use_cache=False")
    if is_cuda and not found.is_tuned:
        raise Mismatch(forms.UNTUNED)


def enter(made: Module, origin: Module, watch: Watch, found: Mixing) -> None:
    """Gives a mixer's copy a `forward` that calls stand-ins where the real one has its sites."""
    patch, outer = patch_of(origin), type(made).forward
    mixes = offer(patch, Mixes)
    if (
        patch is None
        or mixes is None
        or patch.original is not outer
        or "forward" not in vars(origin)
    ):
        return
    old = inspect.unwrap(outer)
    new = source.rewrapped(outer, old, _with_standins(old, mixes, watch, found))

    def forward(*args: object, **kwargs: object) -> object:
        if new is None or kwargs.get(MASK) is not watch.mask:
            watch.stop("does not pass its mask to its mixer")
        return new(made, *args, **kwargs)

    vars(made)["forward"] = forward


def _with_standins(old: FunctionType, mixes: Mixes, watch: Watch, found: Mixing) -> FunctionType:
    scope = old.__globals__ | {n: _standin(site, watch, found) for n, site in mixes.sites.items()}
    return source.dressed(FunctionType(old.__code__, scope, closure=old.__closure__), old)


def _standin(site: Site, watch: Watch, found: Mixing) -> Callable[..., object]:
    found.sites.add(site)
    if isinstance(site, Around):
        assert site.inner is not None
        return _with_standins(site.function, site.inner, watch, found)

    def standin(*args: Any, **kwargs: Any) -> object:
        if reason := site.refusal(kwargs):
            watch.stop(f"is given borders, but {reason}")
        if not isinstance(site, Proved):
            return None
        if not site.form.operation:
            return _masked(watch, *args, **kwargs)
        return _mixed(site, watch, found, *args, **kwargs)

    return standin


def _masked(watch: Watch, hidden_states: Tensor, attention_mask: object) -> Tensor:
    if attention_mask is not watch.mask or watch.dims(hidden_states) != [1]:
        watch.stop("masks with something else than its mask")
    return watch.blank(hidden_states.clone())


def _mixed(site: Proved, watch: Watch, found: Mixing, /, *args: Any, **kwargs: Any) -> object:
    form = site.form
    given = inspect.signature(form.function).bind(*args, **kwargs).arguments
    with watch.mixing():
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        dims = {name: watch.dims(tensor) for name, tensor in tensors.items() if watch.dims(tensor)}
        expected = {name: [dim] for name, dim in form.tokens.items()}
        if dims != expected or not dims or not tensors.keys().isdisjoint(_STATES):
            watch.stop("gives its mixer a state, or tokens in another layout")
        cuts = torch.tensor([0, watch.tokens], dtype=torch.int32)
        result = form.function(*args, **kwargs, cuts=cuts)
        if isinstance(result, str):
            watch.stop(f"runs unfused, since {result}")
        y, *states = tensors_in([result])
        watch.others += states
        first, entering = (tensors[[*form.tokens][place]] for place in (0, -1))
        if not watch.is_blank(entering):
            found.fills_padding = True
        elif form.function is forms.convolve and given.get("bias") is None:
            watch.blank(y)
        if form.function is not forms.convolve:
            keys = first.shape[3]
            keys = forms.scanned_width(keys) if form.function is forms.scan else keys
            found.is_tuned &= forms.is_tuned(keys, entering.shape[3])
    return result
