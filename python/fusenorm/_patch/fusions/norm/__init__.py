"""RMSNorm and LayerNorm: modules, their calls, and PyTorch's functions."""

from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.norm import calls, functional, leaf, prober


def _rewrite(draft: Draft) -> None:
    calls.rewrite(draft)
    functional.rewrite(draft)


FUSION = Fusion("norm", prober.is_candidate, leaf.replace, _rewrite)
