"""Shows that a layer's Python does nothing but launch kernels, and finds all that it reads.

The libraries' code is trusted not to have effects outside its modules. The user's own is watched as
any probe's is. Either is stopped before an effect, and runs on a copy of the layer.
"""

import functools
import itertools
import operator
import random
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

from torch import Tensor
from torch.nn import Module

from fusenorm._graphs import Refusal
from fusenorm._graphs.forms import CONSTANTS
from fusenorm._graphs.guards import Snapshot
from fusenorm._graphs.passes import Call, Passes
from fusenorm._graphs.pools import generator_of
from fusenorm._graphs.rehearsal import READS_A_VALUE, Rehearsal
from fusenorm._graphs.replay import weights_of
from fusenorm._linear import casts
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.analysis.modules import LIBRARIES
from fusenorm._patch.fusions.mixer.sites import Site
from fusenorm._patch.probing.code import summary
from fusenorm._patch.probing.facts import HOLDS, Facts, Hold
from fusenorm._patch.probing.purity import Purity, Stopped, profiled_by
from fusenorm._patch.runtime.state import patch_of
from fusenorm._torch.probing import memory_of

Place = tuple[object, str]  # a Python module, and a name in it
_Answers = dict[tuple[Hold, Module | None], object]
_CHECKPOINTS = ("torch.utils.checkpoint", "torch._dynamo.eval_frame")  # any operator enters these
_TRUSTED = (*LIBRARIES, "diffusers.", "sentence_transformers.", "namedtuple_", *_CHECKPOINTS)


class Proof(NamedTuple):
    """It holds no module, so layers that are alike can share it."""

    is_of_libraries: bool
    places: list[Place]  # the libraries' functions that ran
    facts: list[tuple[Hold, int | None, object]]  # each with its module's place, and its answer


class _Watch:
    """A profile function. It sees every call, so it passes on only those near the user's code."""

    def __init__(self) -> None:
        self.reason = ""
        self.purity = Purity(self.stop, _TRUSTED)
        self.libraries: dict[CodeType, str] = {}  # their modelling code, with its module's name
        self.asked: _Answers = {}  # by the sites, whose fused code has not run
        # By id, since a code object computes its hash anew each time. The entry keeps it alive.
        self._is_users: dict[int, tuple[bool, CodeType]] = {}

    def stop(self, reason: str) -> NoReturn:
        self.reason = self.reason or reason
        raise Stopped

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        code, caller, known = frame.f_code, frame.f_back, self._is_users
        if self.purity.aside is not None or code.co_name == "_find_and_load":
            self.purity(frame, event, argument)
            return
        if event == "c_call":
            owner = getattr(argument, "__self__", None)
            if isinstance(owner, random.Random):
                self.stop("it draws from Python's `random`")
            if argument.__name__ in ("tolist", "numpy") and isinstance(owner, Tensor):
                self.stop(READS_A_VALUE)
        elif event == "return" and code.co_name == "<lambda>" and id(code) in HOLDS:
            self.asked[HOLDS[id(code)], frame.f_locals["module"]] = argument
        elif event == "return" and code is Site.obstacle.__code__:
            self.asked[frame.f_locals["self"].obstacle, None] = argument
        is_near = (known.get(id(code)) or self._met(frame))[0]
        if not is_near and event == "call" and caller is not None:
            is_near = (known.get(id(caller.f_code)) or self._met(caller))[0]
        if is_near:
            self.purity(frame, event, argument)

    def _met(self, frame: FrameType) -> tuple[bool, CodeType]:
        home = str(frame.f_globals.get("__name__"))
        if home.startswith(_TRUSTED) and (".models." in home or ".integrations." in home):
            self.libraries[frame.f_code] = home
        found = self._is_users[id(frame.f_code)] = self.purity.inspects(frame), frame.f_code
        return found


def prove(layer: Module, snapshot: Snapshot, call: Call, inputs: Sequence[Tensor]) -> Proof | str:
    """Or else the reason why there is none."""
    watch, device, copies = _Watch(), inputs[0].device, list[tuple[Module, Snapshot]]()
    rehearsal, generator = Rehearsal(device, watch.stop), generator_of(device)
    start = generator.get_state()

    def function(weights: Mapping[int, Tensor]) -> Callable[[Any], tuple[object, object]]:
        made: Any = call.function(weights)
        copies.append((made.args[0], Snapshot(made.args[0])))
        return made  # type: ignore[no-any-return]

    try:
        weights = weights_of(snapshot) if call.trains else []
        passes = Passes(call._replace(function=function), inputs, weights)
        rehearsal.run(passes, profiled_by(watch))
        if watch.reason or not copies[0][1].holds():
            watch.stop("it keeps something of its call")
        known = [*snapshot.tensors(), *(t for lender in casts.lenders for t in lender.tensors)]
        own = {memory_of(tensor) for tensor in known if tensor.device == device}
        if not rehearsal.foreign <= own | {0}:
            watch.stop("it reads a tensor that is neither an input nor its own, on this device")
        codes = watch.purity.codes
        parts = [part for part in layer.modules() if _is_users(part)] or [layer]
        facts = watch.asked | {(Facts(codes, part).hold, part): True for part in parts if codes}
    except (Refusal, Mismatch) as reason:
        return watch.reason or str(reason)
    except (Stopped, Exception):  # the eager call raises it again, if it is the layer's own
        return watch.reason or "it does not run on a copy of itself"
    finally:
        if rehearsal.draws:  # and only then, since another thread may have drawn meanwhile
            generator.set_state(start)
    numbers: dict[Module | None, int]
    numbers = {part: n for root in (layer, copies[0][0]) for n, part in enumerate(_tree(root))}
    answers = [(hold, numbers.get(part), answer) for (hold, part), answer in facts.items()]
    places = {place for code, home in watch.libraries.items() for place in _globals(code, home)}
    return Proof(not codes, list(places), answers)


def likeness(layer: Module) -> object:
    """What layers of the libraries' classes must have equal, if they are to share a proof."""
    found: list[object] = []
    for part in _tree(layer):
        fields = [(n, v) for n, v in vars(part).items() if type(v) in CONSTANTS and "idx" not in n]
        weights = [
            (name, p is not None and p.requires_grad) for name, p in part._parameters.items()
        ]
        functions = [value for value in vars(part).values() if type(value) is FunctionType]
        found += type(part), patch_of(part), *fields, *weights, *functions, *part._buffers
    return tuple(found)


def _tree(module: Module) -> list[Module]:
    return [part for _, part in module.named_modules(remove_duplicate=False)]


def _is_users(module: Module) -> bool:
    return not type(module).__module__.startswith(_TRUSTED)


class Reads:
    """Whether a layer's code still finds what a proof's run has read outside the layer."""

    def __init__(self, proof: Proof, layer: Module) -> None:
        self._holders, self._names = [p[0] for p in proof.places], [p[1] for p in proof.places]
        self._values = list(map(getattr, self._holders, self._names))
        parts = [weakref.ref(part) for part in _tree(layer)]
        self._facts = [
            (hold, (lambda: None) if place is None else parts[place], answer)
            for hold, place, answer in proof.facts
        ]

    def __call__(self) -> bool:
        now = map(getattr, self._holders, self._names, itertools.repeat(None))
        same = all(map(operator.is_, self._values, now))
        return same and all(hold(part()) == answer for hold, part, answer in self._facts)


@functools.lru_cache(maxsize=1024)
def _globals(code: CodeType, home: str) -> list[Place]:
    """Those that it names, and the functions that it names in Python modules among them."""
    found, module = summary(code), sys.modules.get(home)
    places: list[Place] = [
        (module, n) for n in found.globals if n in getattr(module, "__dict__", ())
    ]
    for holder, name in places:
        if isinstance(inner := getattr(holder, name), ModuleType):
            named = [(inner, attribute) for attribute in found.attributes & vars(inner).keys()]
            places += [place for place in named if place not in places]
    return places
