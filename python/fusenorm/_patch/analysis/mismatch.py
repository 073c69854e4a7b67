"""How any step of `patch` declines."""


class Mismatch(Exception):
    """Why something is left as it was. The text goes into the report."""
