"""Triton kernels, each with the function that launches it. No launch waits for the device."""
