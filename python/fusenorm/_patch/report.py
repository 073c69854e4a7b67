"""What `patch` returns."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple


class Mismatch(Exception):
    """Why something is left as it was."""


class Finding(NamedTuple):
    """Of one module."""

    patch: Any = None
    fused: str = ""
    left: str = ""
    heads: tuple[str, ...] = ()  # the children whose logits a fused loss can do without
    keeps_logits: tuple[str, ...] = ()  # why others cannot

    def has_loss(self) -> bool:
        return bool(self.heads or self.keeps_logits)

    def adding(self, fused: str = "", left: str = "") -> "Finding":
        return self._replace(
            fused="; ".join(filter(None, [self.fused, fused])),
            left="; ".join(filter(None, [self.left, left])),
        )


@dataclass(frozen=True, repr=False)
class Report:
    """By module name.

    Attributes:
        patched: What each patched module now runs.
        skipped: Why each candidate was left as it was. A module with several may be in both.
    """

    patched: dict[str, str]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"Patched {len(self.patched)} modules.", *_grouped(self.patched)]
        if self.skipped:
            lines += [f"Left {len(self.skipped)} as they were.", *_grouped(self.skipped)]
        return "\n".join(lines)


def _grouped(texts: dict[str, str]) -> list[str]:
    """One line for the modules that differ only in their layer's number."""
    counts = Counter((re.sub(r"\b\d+\b", "*", name), text) for name, text in texts.items())
    return [
        f"{count:5} x {name or '(the model)'}: {text}" for (name, text), count in counts.items()
    ]
