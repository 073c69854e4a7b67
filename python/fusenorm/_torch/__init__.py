"""Every private name of PyTorch's that we use. Nothing else touches them."""
