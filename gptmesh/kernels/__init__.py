"""Native kernels for processors: their C sources, and building, loading and calling them."""
