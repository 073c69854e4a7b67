"""`generate`'s first call. It reads the last position alone, and seldom shows its cache."""

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._patch.analysis.modules import is_from_a_library
from fusenorm._patch.fusions.decoding import beams, caches, site
from fusenorm._patch.fusions.padding import promises
from fusenorm._patch.fusions.padding.arguments import is_cache, is_new_cache
from fusenorm._patch.probing.facts import function_of
from fusenorm._patch.runtime import guards

_LOOP = "transformers.generation.utils"
_BETWEEN_STEPS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
# Their methods of those names only ever append ones to a mask.
_PLAIN = _LOOP, "peft.peft_model", "transformers.models.whisper.modeling_whisper"
_HOMES = ("transformers.", "fusenorm.", "accelerate.", "trl.")


def prefill(model: Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    names = "input_ids", "generation_config", "model_kwargs"
    given = dict(zip(names, args, strict=False)) | kwargs
    with _knowing(model, given, sys._getframe(2)):
        outputs = stock(**given)
    cache = outputs.get(caches.name_in(outputs))
    if not is_cache(cache) and site.may_replay(model, given["input_ids"]):
        site.count(model, "they have no cache of transformers' own")
    return outputs


def _knowing(model: Module, given: dict[str, Any], caller: FrameType) -> promises.Context:
    """Notes who can see the cache. It may add a mask to what is given."""
    config, inputs = given["generation_config"], given["model_kwargs"]
    if not is_new_cache(caches.growing(cache := inputs.get(caches.name_in(inputs)))):
        if is_cache(cache):  # an earlier search may have returned it
            caches.held(cache).beams = 1
        return contextlib.nullcontext()
    held, mask = caches.held(cache), inputs.get("attention_mask")
    is_given = getattr(cache, "_is_user_defined", False)
    is_returned = config.return_dict_in_generate or is_given
    is_watched = guards.has_foreign_hooks(model) or not is_from_a_library(model)
    held.is_unseen = not (is_returned or is_watched or config.is_assistant)
    held.is_sealed = held.is_unseen and _runs_libraries_alone(model, caller)
    is_alone = not (is_given or is_watched or hasattr(model, "_reorder_cache"))
    held.beams = config.num_beams if is_alone and beams.is_search(caller) else 1
    if not held.is_unseen or caches.is_a_pair(cache) or promises.shows_records(model, inputs):
        return contextlib.nullcontext()
    ids = given["input_ids"]
    is_whole = config.prefill_chunk_size is None and inputs.get("inputs_embeds") is None
    if mask is None and is_whole and ids.dim() == 2 and site.may_replay(model, ids):
        # With a mask a lone row is rounded up, so that prompts of many lengths share few graphs.
        mask = torch.ones_like(ids)
        given["model_kwargs"] = inputs | {"attention_mask": mask}

    def reads() -> Tensor:
        last = torch.zeros_like(mask, dtype=torch.bool)
        last[:, -1] = True
        return last

    return promises.promising(model, mask, reads, cache)


def _runs_libraries_alone(model: Module, caller: FrameType) -> bool:
    """Whether none of the user's code runs between two steps of the loop that is calling."""
    samples = (caller.f_globals.get("__name__"), caller.f_code.co_name) == (_LOOP, "_sample")
    if not (samples or beams.is_search(caller)):
        return False
    methods = [getattr(model, name) for name in _BETWEEN_STEPS]
    if any(getattr(method, "__module__", "") not in _PLAIN for method in methods):
        return False
    forwards = model.forward, vars(model).get("_original_forward")  # Accelerate's wraps the second
    found = caller.f_locals
    helpers = [*found["logits_processor"], *found["stopping_criteria"], found.get("streamer")]
    parts = [
        part for h in helpers for part in getattr(h, "__dict__", {}).values() if callable(part)
    ]
    return all(
        part is None or _home(part).startswith(_HOMES) for part in (*helpers, *parts, *forwards)
    )


def _home(value: object) -> str:
    """A wrapper takes on the `__module__` of what it wraps, but not its globals."""
    function = function_of(value)
    return str(getattr(function, "__globals__", {}).get("__name__") or type(value).__module__)
