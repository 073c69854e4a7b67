"""One folder for each fusion: what it matches, its probe, its sites and its line in the report."""

from collections.abc import Callable
from typing import NamedTuple

from torch.nn import Module

from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.probing.watch import Probe
from fusenorm._patch.runtime.state import Finding, Leaf, Settings


class Fusion(NamedTuple):
    """It has whichever of these steps it needs. driver.py lists the fusions.

    Attributes:
        name: By which `skip` switches it off.
        claims: Whether a whole module is its candidate. The module then has no other.
        replace: The verdict on such a module. It raises Mismatch to leave it.
        rewrite: Notes its changes to the `forward` of a module that nobody claims.
        describe: Adds to a module's line in the report what is true of it at the moment.
    """

    name: str
    claims: Callable[[Module], bool] = lambda module: False
    replace: Callable[[Module], Finding] = lambda module: Finding()
    rewrite: Callable[[Draft], None] = lambda draft: None
    describe: Callable[[Module, Finding, Settings], Finding] = lambda module, found, _: found


def probed(module: Module, probe: Probe, make: Callable[[], Leaf]) -> Finding:
    """The verdict on a whole module. Either way it rests on all that the probe's runs have read."""
    try:
        patch = make()
    except Mismatch as reason:
        return Finding(left=str(reason), facts=(probe.facts(module).hold,))
    return Finding(patch, str(patch), facts=(probe.facts(module).hold,))
