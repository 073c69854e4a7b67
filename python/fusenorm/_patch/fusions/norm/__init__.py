"""RMSNorm and LayerNorm modules, and their calls."""

from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.norm import calls, leaf, prober

FUSION = Fusion("norm", prober.is_candidate, leaf.replace, calls.rewrite)
