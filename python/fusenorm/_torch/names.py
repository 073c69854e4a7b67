"""Looks up a private name of PyTorch's, which any release may remove."""

import pkgutil
import warnings
from typing import Any

_UNFUSED = "runs every operation in plain PyTorch, unfused"
# The missing names that the kernels cannot run without.
lacking: list[str] = []


def private(path: str, instead: object = None, effect: str = _UNFUSED) -> Any:
    """`torch.<path>`. If that is gone, this warns of the effect and returns `instead`.

    A colon in the path ends the name of a module that has to be imported first.
    """
    try:
        return pkgutil.resolve_name(f"torch.{path}" if ":" in path else f"torch:{path}")
    except (ImportError, AttributeError):
        name = f"torch.{path.replace(':', '.')}"
        message = f"PyTorch has no {name}, so fusenorm {effect}. Upgrade fusenorm."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        if effect == _UNFUSED:
            lacking.append(name)
        return instead
