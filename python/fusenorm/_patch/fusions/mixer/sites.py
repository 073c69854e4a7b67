"""What takes the place of a call of one of transformers' functions for mixers."""

import dataclasses
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from fusenorm._graphs import Refusal
from fusenorm._patch.analysis import source
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions.mixer import gates, steps
from fusenorm._patch.fusions.mixer.proof import Form
from fusenorm._patch.runtime import guards
from fusenorm._patch.runtime.state import CHANGED, ran_unfused

_HOME, _DECORATORS = "transformers.models.", "transformers.integrations.hub_kernels"
_FROM_HUB = "a kernel from the hub runs in place of a mixer's function"
_BORDERS = ("cu_seqlens", "seq_idx")
_PACKED = "transformers' plain mixers cannot keep packed sequences apart"
_LOST = (
    "fusenorm dropped the padding of a batch, but a {} cannot keep its sequences apart: {}. Call"
    ' fusenorm.patch(model, skip=["padding"]).'
)


class Cuts(NamedTuple):
    """A mixer gets this in place of its mask, for a row without padding."""

    starts: Tensor  # of its sequences, as `cu_seqlens`


def _closure(function: Any) -> dict[str, Any]:
    cells = map(source.contents, function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def home(function: object) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _decorated(called: Any) -> Any:
    """With `kernels` installed, transformers' decorators make a module of the function."""
    if isinstance(called, Module) and home(type(called).forward).startswith("kernels."):
        return _closure(type(called).forward).get("func")
    return called


def _written(called: Any) -> FunctionType:
    """The function under those decorators."""
    if home(called) == _DECORATORS:
        found = _closure(called)
        if found.get("is_new_implementation"):
            package = str(getattr(found.get("implementation"), "__module__", "")).partition(".")[0]
            raise Mismatch(f"the installed kernel of `{package}` runs instead")
        called = found.get("implementation")
    if type(called) is not FunctionType or not home(called).startswith(_HOME):
        raise Mismatch("it is not transformers' own function")
    return called


def helpers_of(function: FunctionType) -> Iterator[tuple[str, FunctionType]]:
    """The functions of its file that it calls, by their names."""
    for name in function.__code__.co_names:
        helper = function.__globals__.get(name)
        if type(helper) is FunctionType and helper is not function:
            yield name, helper
            yield from helpers_of(helper) if home(helper) == home(function) else ()


class Site:
    """It knows one function by its global name. By itself it only checks that it is still there."""

    def __init__(self, variables: dict[str, Any], name: str) -> None:
        self._variables, self._name, self._stock = variables, name, variables.get(name)
        self.function = _written(outer := _decorated(self._stock))
        named = outer.__code__.co_consts if home(outer) == _DECORATORS else ()
        self._refused = tuple(name for name in _BORDERS if name in named)
        self._globals = self.function.__globals__
        self.helpers: tuple[tuple[str, FunctionType], ...] = ()

    def obstacle(self, _: object = None) -> str | None:
        """Why the code would not call the function that we know, if it would not."""
        called = self._variables.get(self._name)
        if called is not self._stock:
            return CHANGED
        for name, helper in self.helpers:
            if self._globals.get(name) is not helper:
                return CHANGED
        if isinstance(called, Module):
            own = called.__dict__.get("forward")
            if own is not None and getattr(own, "__func__", None) is not type(called).forward:
                return _FROM_HUB
            return guards.WATCHED if guards.has_hooks(called) else None
        return None

    def refusal(self, kwargs: dict[str, Any]) -> str | None:
        """Some releases ignore a packed batch's borders, and others raise an error for them."""
        for name in self._refused:
            if kwargs.get(name) is not None:
                return _PACKED
        return None

    def __call__(
        self, module: Module, mask: object, called: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """`mask` is the one that the module was given."""
        result = self.obstacle() or self.refusal(kwargs) or self._run(module, mask, args, kwargs)
        if not isinstance(result, str):
            return result
        if type(mask) is Cuts:
            raise RuntimeError(_LOST.format(type(module).__name__, result))
        if _has_state(args, kwargs):
            raise Refusal(result)
        ran_unfused(module, result)
        return called(*gates.as_written(args), **kwargs)

    def _run(
        self, module: Module, mask: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The result, or the reason why there is none."""
        return None


class Proved(Site):
    """A function that computes what our form of it does."""

    def __init__(self, variables: dict[str, Any], name: str, form: Form) -> None:
        super().__init__(variables, name)
        self.form, self.helpers = form, tuple(dict(helpers_of(self.function)).items())

    def _run(
        self, module: Module, mask: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        form, args = self.form, gates.grouped(args)
        if not form.operation:
            given = [*args, *kwargs.values()]
            return given[0] if type(given[-1]) is Cuts else form.function(*args, **kwargs)
        if form.step is not None and _has_state(args, kwargs):
            return form.step(*args, **kwargs)
        if type(mask) is not Cuts:
            return form.function(*args, **kwargs)
        return form.function(*args, **kwargs, cuts=mask.starts) if form.tokens else CHANGED


class Around(Site):
    """A function that calls those, and was rewritten. Its sites need the module and the mask."""

    rewritten: Callable[..., Any]
    inner: "Mixes | None"

    def _run(
        self, module: Module, mask: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return self.rewritten(*args, **kwargs, _fusenorm_module=module, _fusenorm_mask=mask)


@dataclasses.dataclass
class Mixes:
    """Offered by a module whose `forward` has a site wherever it names one of those functions."""

    sites: dict[str, Site]


def _has_state(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any([type(value) is steps.State for value in (*args, *kwargs.values())])  # noqa: C419
