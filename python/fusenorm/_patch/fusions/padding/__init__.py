"""A stack of transformers' layers runs on the real tokens alone, as one row.

Four kinds of site work together. A task's `forward` promises that nobody reads the padded positions
(promises.py). The mask is described instead of being built (masks.py). The loop gathers the tokens,
once a proof has shown that they meet in attention only, and scatters them back (rows.py, proof.py).
Attention then gets the sequences' borders in place of the mask (attention.py), and so do the mixers
of a hybrid model (mixers.py).
"""

from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.padding import attention, masks, promises, rows


def _rewrite(draft: Draft) -> None:
    attention.rewrite(draft)
    masks.rewrite(draft, rows.rewrite(draft))
    promises.rewrite(draft)


FUSION = Fusion("padding", rewrite=_rewrite)
