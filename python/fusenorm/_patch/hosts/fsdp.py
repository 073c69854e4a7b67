"""PyTorch's first FSDP, which replaces a model's parameters by pieces of one flat tensor."""

from collections.abc import Iterable

from torch.nn import Module

from fusenorm._patch.analysis.modules import is_a

FLATTENED = "FSDP1 has flattened its parameters: patch the model before it is wrapped"


def flattened(modules: Iterable[Module]) -> set[Module]:
    wrappers = [module for module in modules if is_a(module, "torch.FullyShardedDataParallel")]
    return {module for wrapper in wrappers for module in wrapper.modules()}
