"""A residual add joins a norm: within a layer, or from one layer to the next."""

from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.norm.calls import Norms
from fusenorm._patch.fusions.residual import adds, stack


def _rewrite(draft: Draft) -> None:
    stack.rewrite(draft, draft.shared(Norms))
    adds.rewrite(draft, draft.shared(Norms))


FUSION = Fusion("residual", rewrite=_rewrite)
