"""`fusenorm bench`. docs/performance.md describes its method."""
