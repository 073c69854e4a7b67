"""Shows what a piece of a model computes, and that it does nothing else."""
