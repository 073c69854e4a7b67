"""Back ends, routes, autograd, vmap and sharding. Nothing here knows an operation."""
