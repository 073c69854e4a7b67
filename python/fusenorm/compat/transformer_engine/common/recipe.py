"""The recipes of `transformer_engine.common.recipe`.

Each can be made, as programs do whether or not they turn FP8 on. Only block scaling can be used.
"""

import enum

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]

Format = enum.Enum("Format", ["E2M1", "E4M3", "E5M2", "HYBRID"])


class Recipe:
    """Keeps its settings as attributes."""

    def __init__(self, **settings: object) -> None:
        vars(self).update(settings)


class Float8BlockScaling(Recipe):
    """The recipe of `fusenorm.fp8_autocast`."""


class DelayedScaling(Recipe):
    """Refused."""


class Float8CurrentScaling(Recipe):
    """Refused."""


class MXFP8BlockScaling(Recipe):
    """Refused."""


class NVFP4BlockScaling(Recipe):
    """Refused."""
