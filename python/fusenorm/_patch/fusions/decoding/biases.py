"""T5's bias of attention's logits, as a table by the distance, which has no length of the cache.

Its code asks the keys for their number, and gives that to `torch.zeros` or to `compute_bias`.
"""

import contextlib
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn import Embedding, Module

from fusenorm._graphs import Refusal
from fusenorm._graphs.forms import CONSTANTS
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.probing import samples, twins

METHOD = "compute_bias"
UNKNOWN = "their attention has a bias that we do not know"

_verdicts: dict[object, bool] = {}


class Bias:
    """`table` is as `decode_attention` takes it, or None for zeros."""

    def __init__(self, table: Tensor | None) -> None:
        self.table = table

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal("they read their bias outside attention")


def by_distance(module: Module, compute: Callable[..., Tensor], device: object) -> Bias:
    """For the token that follows those in the cache. `compute` is the module's method."""
    method, fields = getattr(type(module), METHOD, None), vars(module)
    reach = fields.get("relative_attention_max_distance")
    is_stock = getattr(method, "__module__", "").startswith("transformers.models.")
    if not is_stock or METHOD in fields or type(reach) is not int:
        raise Refusal(UNKNOWN)
    key = method, *[(n, v) for n, v in fields.items() if type(v) in CONSTANTS and "idx" not in n]
    if key not in _verdicts:
        _verdicts[key] = twins.afresh(lambda: _depends_on_distance(module, reach))
    if not _verdicts[key]:
        raise Refusal(UNKNOWN)
    return Bias(_at(compute, reach, device).float().contiguous())


def _at(compute: Callable[..., Tensor], position: int, device: object = None) -> Tensor:
    return compute(1, position + 1, device=device, past_seen_tokens=position)[0, :, 0]


def _depends_on_distance(module: Module, reach: int) -> bool:
    """And on nothing else, and is the same for all distances from `reach` on."""

    def child(part: Module) -> Module:
        return twins.twin(part, torch.float32, False) if type(part) is Embedding else Module()

    def holds() -> bool:
        twin = twins.copied(module, False, lambda name, t: samples.random(name, t.shape), child)
        table = _at(compute := getattr(twin, METHOD), reach)
        columns = {n: torch.arange(reach - n, reach + 1).clamp(min=0) for n in (1, 7, 9 * reach)}
        return all(_at(compute, n).equal(table[:, own]) for n, own in columns.items())

    with contextlib.suppress(Mismatch):
        return twins.attempt(holds)
    return False
