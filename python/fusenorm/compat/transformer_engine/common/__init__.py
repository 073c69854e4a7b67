"""`transformer_engine.common`."""

from fusenorm.compat.transformer_engine.common import recipe

__all__ = ["recipe"]
