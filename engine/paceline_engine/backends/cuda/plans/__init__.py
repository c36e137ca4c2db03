"""What the host works out about a step, so that kernels only have to follow tables."""
