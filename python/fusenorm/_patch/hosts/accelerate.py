"""Accelerate's wrappers: its device hooks, and `prepare` with mixed precision."""

from collections.abc import Iterator

from torch.nn import Module

from fusenorm._patch.hosts.places import Place


def places(module: Module) -> Iterator[Place]:
    yield Place(module, "_old_forward")
