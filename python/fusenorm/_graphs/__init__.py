"""Capture and replay of a function of tensors. It knows no model.

No graph keeps anything between two replays. Its inputs are copied in, its results are copied out,
and its backward pass computes the forward pass again, as a checkpoint does. So all graphs share one
pool of scratch memory, and they may be replayed in any order, any number of times.
"""


class Refusal(Exception):
    """Why a call runs eagerly. The text is for the report."""
