"""Weights as the bytes that the native kernels read. native/formats.h gives the layouts."""
