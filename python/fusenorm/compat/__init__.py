"""Other libraries' interfaces on our kernels, so that a program changes one import."""
