"""What a site asks before it runs a fusion: would anyone notice that a module is not called?

Sites ask many times in each layer. So this reads a module's dictionary, which costs a third of what
its attributes do.
"""

import ast
import sys
from types import MethodType
from typing import Any

import torch
from torch.nn import Module

from fusenorm import _C
from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.probing.facts import Facts
from fusenorm._patch.runtime.state import CHANGED, MARK, Installed, Patch, ran_unfused
from fusenorm._torch.checkpoints import as_in_forward
from fusenorm._torch.internals import has_global_hooks, is_dynamo_compiling

_RECORDER = "transformers.utils.output_capturing"
WATCHED = "a fusion would skip a child that has a hook or another forward"


def has_hooks(*modules: Module) -> bool:
    found: object = has_global_hooks()
    for module in modules:
        fields = module.__dict__
        found = (
            found
            or fields["_forward_pre_hooks"]
            or fields["_backward_hooks"]
            or fields["_backward_pre_hooks"]
            or (
                fields["_forward_hooks"]
                and not all(map(is_idle, fields["_forward_hooks"].values()))
            )
        )
    answer = True if found else False  # noqa: SIM210 (the compiler takes no `bool` of a dictionary)
    return as_in_forward(answer) if torch.is_grad_enabled() else answer


def has_foreign_hooks(module: Module) -> bool:
    """Apart from FSDP2's and transformers' recorders, which take tensors of any shape."""
    fields = module.__dict__
    if fields["_backward_hooks"] or fields["_backward_pre_hooks"] or has_global_hooks():
        return True
    for hook in (*fields["_forward_pre_hooks"].values(), *fields["_forward_hooks"].values()):
        if not str(getattr(hook, "__module__", "")).startswith(
            ("torch.distributed.fsdp.", _RECORDER)
        ):
            return True
    return False


def has_own_hooks(module: Module) -> bool:
    """Around its forward pass, apart from transformers' recorders."""
    fields = module.__dict__
    for hook in fields["_forward_hooks"].values():
        if getattr(hook, "__module__", None) != _RECORDER:
            return True
    return bool(fields["_forward_pre_hooks"])


def only_asks_for_gradients(hook: object) -> bool:
    """Activation checkpointing leaves one more of these on the embedding each time it starts."""
    home, name = (str(getattr(hook, name, "")) for name in ("__module__", "__name__"))
    return home.startswith(("transformers.", "peft.")) and "make_inputs_require_grad" in name


def runs_its_class(module: Module) -> bool:
    return "forward" not in module.__dict__ or _is_stock(module)


def collector() -> Any:
    """The context variable in which transformers' recording hooks look for their lists."""
    return getattr(sys.modules.get(_RECORDER), "_active_collector", None)


def recording() -> dict[str, list[object]]:
    """The lists into which transformers is recording the layers' results."""
    variable = collector()
    found = (variable and variable.get()) or {}
    return {name: values for name, values in found.items() if not name.startswith("_")}


def records() -> list[list[object]]:
    return [*recording().values()]


def bypassable(module: Module | None) -> Patch | None:
    """The module's patch, if nothing else runs when the module is called."""
    fields = {} if module is None else module.__dict__
    record: Installed | None = fields.get(MARK)
    method = fields.get("forward")
    if module is None or record is None or not isinstance(method, MethodType):
        return None
    patch = record.patch
    return patch if method.__self__ is record and not has_hooks(module) else None


def holds(facts: Facts, module: Module) -> bool:
    """Whether a probe's verdict is true of this call. If not, the report learns why."""
    if not facts.hold(module):
        ran_unfused(module, CHANGED, warns=True)
        return False
    if is_watched(facts, module):
        ran_unfused(module, WATCHED)
        return False
    return True


def is_watched(facts: Facts, module: Module) -> bool:
    for child in facts.children(module):  # noqa: SIM110, since a generator costs each call more
        if has_hooks(child) or not runs_its_class(child):
            return True
    return False


def _is_stock(module: Module) -> bool:
    """Whether a child without parameters runs its class's code, or what is meant to equal it."""
    fields = module.__dict__
    moves = type(fields.get("_hf_hook")).__name__ == "AlignDevicesHook"
    inner = fields.get("_old_forward" if moves else "forward")
    if not isinstance(inner, MethodType):
        return False
    if inner.__self__ is not module:
        return inner.__self__ is fields.get(MARK)
    return "_kernel_repo" in fields or inner.__func__ is type(module).forward


def is_plain_inference() -> bool:
    """Whether this is eager, without gradients, and watched by no mode and no global hook."""
    return not (
        is_dynamo_compiling() or torch.is_grad_enabled() or _C.is_observed() or has_global_hooks()
    )


def inference(draft: Draft, node: ast.AST) -> ast.expr:
    """`is_plain_inference()` at that node. Outside every `with`, it is asked once for all."""
    inside = draft.flow.context(node) is not None
    return draft.call(is_plain_inference) if inside else draft.once(is_plain_inference)


def parameter(module: Module, name: str) -> Any:
    """`getattr`, at a fifth of its cost."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def is_idle(hook: Any) -> bool:
    """transformers leaves its recording hooks in place after the one call that needed them."""
    if is_dynamo_compiling() or getattr(hook, "__module__", None) != _RECORDER:
        return False
    variable = collector()
    names = getattr(getattr(hook, "__code__", None), "co_freevars", ())
    if variable is None or "key" not in names:
        return False
    return hook.__closure__[names.index("key")].cell_contents not in (variable.get() or ())
