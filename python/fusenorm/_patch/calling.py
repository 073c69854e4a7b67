"""What calling a module would do besides its `forward`.

Sites ask this many times in each layer, so it reads a module's dictionary, which costs a third of
what its attributes do.
"""

import sys
from typing import Any

import torch
from torch.nn.modules import module as everyone

from fusenorm import _C
from fusenorm._torch.checkpoints import as_in_forward
from fusenorm._torch.internals import is_dynamo_compiling


def has_hooks(*modules: Any) -> bool:
    found: object = (
        everyone._global_forward_hooks
        or everyone._global_forward_pre_hooks
        or everyone._global_backward_hooks
        or everyone._global_backward_pre_hooks
    )
    for module in modules:
        fields = module.__dict__
        found = (
            found
            or fields["_forward_pre_hooks"]
            or fields["_backward_hooks"]
            or fields["_backward_pre_hooks"]
            or (
                fields["_forward_hooks"]
                and not all(map(_is_idle, fields["_forward_hooks"].values()))
            )
        )
    answer = True if found else False  # noqa: SIM210 (the compiler takes no `bool` of a dictionary)
    return as_in_forward(answer) if torch.is_grad_enabled() else answer


def own_forward(kind: Any) -> Any:
    """That class's `forward`; or False, if other code has replaced it."""
    home = getattr(kind.forward, "__globals__", {}).get("__name__")
    return home == kind.__module__ and kind.forward


def is_plain_inference() -> bool:
    """Whether this is eager, without gradients, and watched by no mode and no global hook."""
    return not (
        is_dynamo_compiling()
        or torch.is_grad_enabled()
        or _C.is_observed()
        or everyone._global_forward_hooks
        or everyone._global_forward_pre_hooks
    )


def bare_parameters(module: Any) -> Any:
    """In plain inference: its parameters, if calling it runs its class's `forward` alone."""
    fields = module.__dict__
    wrapped = fields["_forward_hooks"] or fields["_forward_pre_hooks"] or "forward" in fields
    return () if wrapped else fields["_parameters"]


def parameter(module: torch.nn.Module, name: str) -> Any:
    """`getattr`, at a fifth of its cost."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def _is_idle(hook: Any) -> bool:
    """transformers leaves its recording hooks in place after the one call that needed them."""
    home = "transformers.utils.output_capturing"
    if is_dynamo_compiling() or getattr(hook, "__module__", None) != home:
        return False
    collector = getattr(sys.modules[home], "_active_collector", None)
    names = getattr(getattr(hook, "__code__", None), "co_freevars", ())
    if collector is None or "key" not in names:
        return False
    return hook.__closure__[names.index("key")].cell_contents not in (collector.get() or ())
