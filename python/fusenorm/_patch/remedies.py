"""What a user can do about each line of the report's `skipped`."""

import re

from torch.nn import Module

from fusenorm._patch.analysis.modules import is_from_a_library
from fusenorm._patch.driver import FUSIONS

_NOTHING = "That part runs as written and stays right, so nothing needs doing"
_LOSS = "Call `fusenorm.cross_entropy` in the loss's code"
# A reason may end with its own remedy, as an order after a colon or as a sentence.
_OWN = re.compile(r"(: |\. |, )(write|define|patch|pass|Pass|Call) |`fusenorm\.\w+` fuses")

_BY_REASON = {
    "`skip` names it": "Leave it out of `skip` to fuse it",
    "is not the code that runs": "Restart Python, so that it loads the file as it is now",
    "a decorator of its forward": "Give the decorator `functools.wraps`",
    "its head has hooks": "Remove the head's hooks or its offloading, or keep the logits",
    "despite keep_logits=False": "Call `fusenorm.linear_cross_entropy` in its forward",
    "no module computes a loss": "Call `fusenorm.linear_cross_entropy` on the hidden states",
    "its loss": _LOSS,
    "computes the loss": _LOSS,
    "experts_implementation is": 'Load the model with `experts_implementation="eager"`',
    "only 'sdpa' is replaced": 'Load the model with `attn_implementation="sdpa"`',
    "not multiples of": "Pad the layer's sizes to run it in FP8",
    "this release": "Upgrade fusenorm",
    "RoPE is not fused": "Call `fusenorm.rope` in its forward",
    "it is none of SiLU": _NOTHING,
    "the activation is not fused": "Call `fusenorm.silu_and_mul` or its kin in its forward",
    "residual add is not fused": "Call `fusenorm.add_rms_norm` or `add_layer_norm` in its forward",
}
# For a whole module that a fusion has turned down, whatever the probe found.
_BY_FUSION = {
    "norm": "If it is a plain norm, call `fusenorm.rms_norm` or `layer_norm` in its forward",
    "gated_norm": "If it is a plain gated norm, call `fusenorm.gated_rms_norm` in its forward",
    "experts": "Call `fusenorm.moe_experts` in its forward",
}


def add_to(skipped: dict[str, str], modules: dict[str, Module]) -> None:
    known: dict[tuple[str, type], str] = {}  # most lines are those of another layer
    for name, text in skipped.items():
        key = text, type(module := modules.get(name))
        if key not in known:
            known[key] = _with_remedies(text, module)
        skipped[name] = known[key]


def _with_remedies(text: str, module: Module | None) -> str:
    """The reasons, which semicolons part, and then what would cure those that do not say."""
    open_reasons = [reason for reason in text.split("; ") if not _OWN.search(reason)]
    found = [
        next((remedy for words, remedy in _BY_REASON.items() if words in reason), None)
        for reason in open_reasons
    ]
    remedies = [*dict.fromkeys(filter(None, found))]
    if not remedies and not _OWN.search(text):
        claimed = (f.name for f in FUSIONS if module is not None and f.claims(module))
        remedies = [_BY_FUSION.get(next(claimed, ""), _NOTHING)]
    # A library's code is not the user's to edit.
    if remedies and module is not None and is_from_a_library(module):
        remedies = [remedy for remedy in remedies if "in its forward" not in remedy] or [_NOTHING]
    return ". ".join([text, *remedies])
