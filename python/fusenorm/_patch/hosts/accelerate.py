"""Accelerate's wrappers: its device hooks, and `prepare` with mixed precision."""

from collections.abc import Iterator

from torch.nn import Module

from fusenorm._patch.hosts.places import Place, cell_of, home_of
from fusenorm._patch.probing.facts import function_of


def places(module: Module) -> Iterator[Place]:
    yield Place(module, "_old_forward")
    # Each `prepare` puts a conversion to float32 around autocast around the bare function.
    function, autocast = function_of(vars(module).get("forward")), None
    while home_of(function) == "accelerate.utils.operations":
        autocast = function.__wrapped__.__wrapped__
        function = cell_of(autocast, "func").cell_contents
    if autocast is not None and function is not None:
        yield Place(cell_of(autocast, "func"), "cell_contents", module)
        # `unwrap_model` follows these back.
        yield from (Place(autocast, "__wrapped__", module), Place(module, "_original_forward"))
