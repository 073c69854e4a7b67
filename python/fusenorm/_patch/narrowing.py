"""Which modules `fp8=True` chooses: the linear layers of the blocks.

The choice needs the whole model, so it is kept as an attribute of each chosen layer. A copy or a
pickle of the layer then has it too.
"""

import re
from collections.abc import Iterable, Iterator

from torch.nn import Embedding, Module, ModuleList, Sequential

from fusenorm._base import checks
from fusenorm._ops.products.fp8_by_rows import require_fp8
from fusenorm._patch.analysis.modules import is_a, is_dense, own_tensors, shape_of
from fusenorm._patch.fusions import lora
from fusenorm._patch.runtime.state import IN_FP8

_OUTSIDE = re.compile(r"(^|_)(heads?|classifiers?|score|pooler|embed[a-z]*)(_|$)")
_ROUTER = re.compile(r"(router|gating|expert_gate)\b", re.IGNORECASE)
_GATE = ("gate", "wg")  # beside experts
# The last of so many blocks stays in 16 bits. No later block corrects its errors: of SmolLM2's 30,
# it causes over a fifth of what FP8 adds to the loss.
_DEEP = 16


def chosen(holder: object, modules: list[tuple[str, Module]], skipped: set[Module]) -> set[Module]:
    """Raises ValueError if there is none, or if one is on a device without FP8."""
    if is_a(holder, "transformers.Trainer"):
        models = [vars(holder).get(name) for name in ("model", "ref_model")]
    else:
        children = {child for _, module in modules for child in module.children()}
        models = [module for _, module in modules if module not in children]
    found = {layer for model in models if isinstance(model, Module) for layer in _of(model)}
    if not found:
        raise checks.wrong_value("fp8", "a model with linear layers in its blocks", "one without")
    found -= skipped
    for device in {tensor.device for layer in found for tensor in layer.parameters()}:
        require_fp8(device)
    return found


def mark(modules: Iterable[tuple[str, Module]], layers: set[Module]) -> None:
    for _, module in modules:
        if module in layers:
            vars(module)[IN_FP8] = True
        else:
            vars(module).pop(IN_FP8, None)


def _of(model: Module) -> Iterator[Module]:
    """A model without a stack of blocks is one block."""
    tied = {id(part.weight) for part in model.modules() if isinstance(part, Embedding)}
    for stack in list(_stacks(model)) or [model]:
        blocks = list(stack.children()) if _is_stack(stack) else []
        spared = set(blocks[-1].modules()) if len(blocks) >= _DEEP else set()
        for layer in _layers(stack, stack is model and not _is_stack(model)):
            if id(layer._parameters.get("weight")) not in tied and layer not in spared:
                yield layer


def _is_stack(module: Module) -> bool:
    if not isinstance(module, (ModuleList, Sequential)):
        return False
    kinds = [type(part) for part in module.children() if any(map(is_dense, part.modules()))]
    if isinstance(module, ModuleList):
        return bool(kinds)
    blocks = [type(part) for part in module.children() if part._modules and type(part) in kinds]
    return len(set(blocks)) < len(blocks)


def _stacks(module: Module) -> Iterator[Module]:
    if _is_stack(module):
        yield module
        return
    for name, child in module.named_children():
        yield from () if _OUTSIDE.search(name) else _stacks(child)


def _layers(module: Module, may_have_heads: bool) -> Iterator[Module]:
    """Linear ones, and experts that share a tensor."""
    if lora.claims(module):  # the rest of it are adapters
        yield from _layers(module.get_submodule("base_layer"), False)
        return
    stacked = any(len(shape_of(tensor)) == 3 for tensor in own_tensors(module).values())
    if is_dense(module) or (stacked and "expert" in type(module).__name__.lower()):
        yield module
        return
    routes = any("expert" in name for name in module._modules)
    for name, child in module.named_children():
        is_router = _ROUTER.search(f"{name} {type(child).__name__}") or (routes and name in _GATE)
        if not (is_router or (may_have_heads and _OUTSIDE.search(name))):
            yield from _layers(child, may_have_heads)
