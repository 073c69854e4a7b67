"""A language model's call for one new token is replayed whole, from one CUDA graph.

The graph finds the cache through a table on the device (caches.py), so it serves every length and
every cache, and a hybrid model's states too (states.py). The model's code meets stand-ins for the
cache and the mask (standins.py), through which attention runs our kernel (attention.py). site.py
decides how each call runs, and prompts.py lets `generate`'s first call drop its padding.
`generate`'s own loop stays in charge, but for how a beam search reorders the cache (beams.py). An
encoder-decoder's step also reads the encoder's results (encoders.py), through more stand-ins
(pairs.py).
"""

from collections.abc import Callable
from typing import Any

from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.modules import is_a
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.decoding import biases, caches, pairs, prompts, site, standins
from fusenorm._patch.fusions.padding import attention, masks
from fusenorm._patch.runtime import doors
from fusenorm._patch.runtime.rewritten import Shortcut
from fusenorm._torch.internals import is_dynamo_compiling


def _masks(function: Callable[..., object], /, **given: Any) -> object:
    """For a model that takes images too, and makes its text model's masks itself."""
    cache = given.get(caches.name_in(given) or "")
    if is_dynamo_compiling() or type(cache) is not standins.Cache:
        return function(**given)
    return cache.masks(function, given)


def _rewrite(draft: Draft) -> None:
    if "padding" not in draft.rules.fusions:  # whose two sites we need
        attention.rewrite(draft)
        masks.rewrite(draft, ())
    for call in draft.calls:
        if getattr(call.func, "id", "") == "create_masks_for_generate" and not call.args:
            draft.route(call, _masks)
            draft.needed = True
        elif draft.is_own(call.func) and call.func.attr == biases.METHOD:
            draft.route(call, pairs.compute_bias, draft.me)
            draft.needed = True
    if draft.is_forward and is_a(draft.module, "transformers.GenerationMixin"):
        draft.offers[Shortcut] = Shortcut(site.answer)
        doors.add(draft.offers, "_prefill", prompts.prefill)
        draft.needed = True


FUSION = Fusion("decoding", rewrite=_rewrite)
