"""What `patch` and `report` return."""

import re
from collections import Counter
from dataclasses import dataclass, field

from torch.nn import Module

from fusenorm._base import checks
from fusenorm._patch.driver import FUSIONS
from fusenorm._patch.runtime.state import Tally, record_of


@dataclass(frozen=True, repr=False)
class Report:
    """By module name. Printed, it also counts the eager calls so far that ran fused or did not.

    Attributes:
        patched: What each patched module now runs.
        skipped: Why each candidate was left as it was, and what to do. A module may be in both.
    """

    patched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    _sources: dict[str, str] = field(default_factory=dict)
    _tallies: dict[str, Tally] = field(default_factory=dict, compare=False)
    _notes: list[str] = field(default_factory=list)

    def source(self, name: str) -> str:
        """The code that runs in place of that module's `forward`."""
        if not isinstance(name, str):
            raise checks.wrong_type("name", "a str", name)
        if name not in self._sources:
            example = f", such as {[*self._sources][-1]!r}" if self._sources else ""
            raise checks.wrong_value("name", f"that of a patched module{example}", repr(name))
        return self._sources[name]

    def _without_losses(self, reason: str) -> None:
        for name, text in list(self.patched.items()):
            if re.search("cross_entropy|log_probs", text):
                kept = [p for p in text.split("; ") if not re.search("entropy|log_probs|chunk", p)]
                self.patched[name] = "; ".join(kept)
                self.skipped[name] = "; ".join(filter(None, [self.skipped.get(name), reason]))
                if not kept:
                    del self.patched[name]

    def __repr__(self) -> str:
        lines = [f"Patched {len(self.patched)} modules.", *_grouped(_ones(self.patched))]
        lines += self._notes
        if self.skipped:
            lines += [f"Left {len(self.skipped)} as they were.", *_grouped(_ones(self.skipped))]
        tallies = self._tallies.items()
        fused, unpadded, replayed = (
            sum(getattr(t, name) for _, t in tallies) for name in ("fused", "unpadded", "replayed")
        )
        lines += _counted(fused, "fused", {name: tally.unfused for name, tally in tallies})
        lines += _counted(unpadded, "without padding", {name: t.padded for name, t in tallies})
        lines += _counted(replayed, "from a graph", {name: t.eager for name, t in tallies})
        return "\n".join(lines)


def of(modules: list[tuple[str, Module]]) -> Report:
    report, inside_skipped = Report(), set[Module]()
    for name, module in modules:
        if (record := record_of(module)) is None:
            continue
        finding, settings = record.finding, record.settings
        if settings.is_skipped:
            if module not in inside_skipped:
                report.skipped[name] = f"{type(module).__name__}: `skip` names it"
            inside_skipped.update(module.children())
            continue
        for fusion in FUSIONS:
            if fusion.name not in settings.skip:
                finding = fusion.describe(module, finding, settings)
        if finding.fused:
            report.patched[name] = finding.fused
        if finding.left:
            report.skipped[name] = f"{type(module).__name__}: {finding.left}"
        if finding.patch is not None:
            whole = f"# Its whole forward is replaced by: {finding.fused or finding.left}"
            report._sources[name] = finding.patch.source or whole
        report._tallies[name] = record.tally
    return report


def _counted(count: int, how: str, reasons: dict[str, Counter[str]]) -> list[str]:
    others = {(name, why): n for name, own in reasons.items() for why, n in list(own.items())}
    ending = f", and {sum(others.values())} did not." if others else "."
    return [f"{count} calls ran {how}{ending}", *_grouped(others)] if count or others else []


def _ones(texts: dict[str, str]) -> dict[tuple[str, str], int]:
    return dict.fromkeys(texts.items(), 1)


def _grouped(counts: dict[tuple[str, str], int]) -> list[str]:
    """One line for the modules that differ only in their layer's number."""
    totals: Counter[tuple[str, str]] = Counter()
    for (name, text), count in counts.items():
        totals[re.sub(r"\b\d+\b", "*", name), text] += count
    return [
        f"{count:5} x {name or '(the model)'}: {text}" for (name, text), count in totals.items()
    ]
