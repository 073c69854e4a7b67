"""Shows that a stack's tokens meet only in attention and in mixers, which get the borders.

Each layer runs once, on a copy without weights and with a prime number of tokens. Any size that
this prime divides then counts tokens, and tokens.py checks each operator by those sizes.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleDict, ModuleList, Parameter

from fusenorm._graphs.guards import Snapshot
from fusenorm._linear.products import is_linear
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.analysis.modules import (
    LIBRARIES,
    is_a,
    is_from_a_library,
    is_projection,
    shape_of,
    unwrapped,
)
from fusenorm._patch.fusions.experts import ExpertsPatch
from fusenorm._patch.fusions.padding import arguments, attention, mixers
from fusenorm._patch.fusions.padding.arguments import Arguments, CacheWriter
from fusenorm._patch.fusions.padding.masks import described
from fusenorm._patch.fusions.padding.mixers import Mixing
from fusenorm._patch.fusions.padding.tokens import Watch
from fusenorm._patch.probing import twins
from fusenorm._patch.probing.purity import Purity, Stopped, profiled_by
from fusenorm._patch.runtime import guards
from fusenorm._patch.runtime.state import MARK, offer, patch_of
from fusenorm._torch import internals

_PRIMES = (13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
_SETTINGS = (bool, int, float, str)
_MOST_PROOFS, _STATES_KEPT = 64, 4
_HOOKED = "a hook in its layers would see their tokens in another layout"


class Known:
    """The verdicts on a stack's layers, for each of the latest states that they have been in."""

    def __init__(self) -> None:
        self.verdicts: dict[object, Mixing | str] = {}
        self._states: list[tuple[Snapshot, object]] = []

    def structure(self, layers: Module) -> object:
        """Walking the thousands of modules of a model with adapters takes a tenth of its step."""
        if internals.has_global_hooks():
            raise Mismatch(_HOOKED)
        for snapshot, found in self._states:
            if snapshot.is_of(layers) and snapshot.holds_but_for_tensors():
                return found
        found = _Structure(_structure(layers))
        self._states = [(Snapshot(layers), found), *self._states[: _STATES_KEPT - 1]]
        return found


class _Structure(tuple[object, ...]):
    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


def require(layers: Module, config: object, given: Arguments, known: Known) -> Mixing:
    """Raises Mismatch unless it holds for a list of layers, or a lone one, that is called so."""
    for name, value in given.items():
        if value is not None and name in arguments.BY_TOKEN:
            arguments.by_token(name, value, lambda x: x, given.first().shape[1])
    is_list, verdicts = isinstance(layers, ModuleList), known.verdicts
    structure = known.structure(layers) if is_list else tuple(_structure(layers))
    key = given.kinds(), given.first().dtype, _settings(config), structure
    if key not in verdicts:
        if len(verdicts) >= _MOST_PROOFS:
            raise Mismatch("its layers' settings keep changing")
        try:
            each = list(layers.children()) if is_list else [layers]
            verdicts[key] = twins.isolated(functools.partial(_prove_each, each, given, is_list))
        except Mismatch as reason:
            verdicts[key] = str(reason)
    if isinstance(verdict := verdicts[key], str):
        raise Mismatch(verdict)
    return verdict


def _settings(holder: object) -> tuple[object, ...]:
    return tuple([value for value in vars(holder).values() if type(value) in _SETTINGS])


def _structure(layers: Module) -> Iterator[object]:
    """All that a proof rests on."""
    for module in layers.modules():
        fields, kind = module.__dict__, type(module)
        if guards.has_foreign_hooks(module):
            raise Mismatch(_HOOKED)
        if not guards.runs_its_class(module) or "_compiled_call_impl" in fields:
            raise Mismatch("its layers are compiled, or other code has replaced a forward in them")
        yield kind.forward, fields["_parameters"].get("bias") is None
        if kind is not Linear and kind is not ModuleDict and "in_features" not in fields:
            yield getattr(fields.get(MARK), "patch", None), _settings(module)


class _ByToken(Module):
    """Stands for a module that is known to treat each token by itself."""

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        return torch.zeros_like(x)


def _hollow(module: Any, dtype: torch.dtype, origins: dict[int, Module]) -> Module:
    """A copy whose weights take no memory."""

    def like(_: str, tensor: Tensor) -> Tensor:
        one = torch.zeros((), dtype=dtype if tensor.is_floating_point() else tensor.dtype)
        return Parameter(one.expand(shape_of(tensor)), False)

    module = unwrapped(module)
    while is_a(module, "peft.ParamWrapper"):  # which only changes a weight
        module = module.base_layer
    if isinstance(patch_of(module), ExpertsPatch):
        return _ByToken()
    if type(module).forward.__module__.startswith("torch.distributed"):
        raise Mismatch(f"its layers are wrapped in {type(module).__name__}")
    if (
        is_projection(module)
        and not is_linear(module)
        and all(map(is_from_a_library, module.modules()))
    ):
        has_bias = any("bias" in name for name, _ in module.named_parameters())
        # In the place of LoRA's layer, or of one in 4 bits.
        module = Linear(module.in_features, module.out_features, has_bias, "meta")
    made = twins.copied(module, module.training, like, lambda c: _hollow(c, dtype, origins))
    vars(made)["gradient_checkpointing"], origins[id(made)] = False, module
    return made


def _prove_each(layers: list[Module], given: Arguments, is_stack: bool) -> Mixing:
    found = Mixing()
    watches = [_prove(layer, given, found) for layer in layers]
    if is_stack and not any(watch.attending or watch.has_mixed for watch in watches):
        name = type(layers[0]).__name__
        raise Mismatch(f"a {name} does not pass its mask to transformers' attention")
    return found


def _prove(layer: Module, given: Arguments, found: Mixing) -> Watch:
    x, origins = given.first(), dict[int, Module]()
    made = _hollow(layer, x.dtype, origins)
    sizes = {x.shape[2], *(n for tensor in made.parameters() for n in tensor.shape if n)}
    primes = [prime for prime in _PRIMES if all(size % prime for size in sizes)]
    # A second length shows a number that was computed from the first.
    trusted = all(map(is_from_a_library, origins.values()))
    watches = [Watch(prime, attention.stock_function()) for prime in primes[: 2 - trusted]]
    for watch in watches:
        for part in made.modules():
            mixers.enter(part, origins.get(id(part), part), watch, found)
        _run(made, given, watch, trusted)
    if watches[0].numbers != watches[-1].numbers:
        raise Mismatch(f"a {type(layer).__name__} computes with its number of tokens")
    for module, code in watches[0].attending:
        origin = origins.get(id(module))
        patch = patch_of(origin)
        ours = offer(patch, attention.Attends) is not None and "forward" in vars(origin)
        if not (ours and patch is not None and patch.is_of(code)):
            raise Mismatch(f"its {type(module).__name__} is not patched")
    return watches[0]


def _run(made: Module, given: Arguments, watch: Watch, trusted: bool) -> None:
    x, tokens = given.first(), watch.tokens

    def small(name: str, value: Any) -> object:
        def row(tensor: Tensor) -> Tensor:
            return torch.zeros(1, tokens, *tensor.shape[2:], dtype=tensor.dtype)

        if value is not None and name in arguments.BY_TOKEN:
            return arguments.by_token(name, value, row, x.shape[1])
        if described(value):
            return watch.mask
        if arguments.is_cache(value):
            return CacheWriter(None, None)
        return value if value is None or type(value) in _SETTINGS else watch.untouchable()

    call = given.mapped(small).with_first(torch.zeros(1, tokens, x.shape[2], dtype=x.dtype))
    before = [dict(vars(part)) for part in made.modules()]
    try:
        with watch.watching(), contextlib.nullcontext() if trusted else _pure(watch):
            y = call.call(functools.partial(type(made).forward, made))
        first, *others = y if type(y) is tuple else (y,)
        if first.shape != call.first().shape or any(other is not None for other in others):
            watch.stop("returns more than its hidden states")
        for part, fields in zip(made.modules(), before, strict=True):
            if any(value is not fields.get(name) for name, value in vars(part).items()):
                watch.stop("keeps something of its call")
    except (Stopped, Exception):  # it is someone else's code, on inputs that it never met
        reason = watch.reason or "does not run on a probe's small inputs"
        raise Mismatch(f"a {type(made).__name__} {reason}") from None


def _pure(watch: Watch) -> contextlib.AbstractContextManager[None]:
    return profiled_by(Purity(lambda reason: watch.stop(reason.removeprefix("it ")), LIBRARIES))
