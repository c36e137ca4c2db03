"""The native CPU kernels as a backend."""
