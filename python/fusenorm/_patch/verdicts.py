"""Lets modules that are alike share a verdict. One lives only as long as a module that has it."""

import weakref
from collections.abc import Callable

from torch.nn import Module

from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.runtime.state import Finding

_MOST_OF_A_KIND = 8  # so that modules which all differ cost no more each, however many there are
# By a key's hash, since the key itself holds classes, and a class may hold its only instance.
_known: weakref.WeakValueDictionary[tuple[int, int], Finding] = weakref.WeakValueDictionary()


def shared(key: object, module: Module, find: Callable[[], Finding]) -> Finding:
    """A verdict with that key whose facts hold for this module, or else a new one.

    If `find` raises Mismatch, it has not said what it read, and so its verdict is not shared.
    """
    places = [(hash(key), index) for index in range(_MOST_OF_A_KIND)]
    for finding in map(_known.get, places):
        if finding is not None and finding.key == key and all(f(module) for f in finding.facts):
            return finding
    try:
        finding = find()
    except Mismatch as reason:
        return Finding(left=str(reason))
    finding.key = key
    _known[next((place for place in places if place not in _known), places[-1])] = finding
    return finding
