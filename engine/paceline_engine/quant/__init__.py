"""Quantized weights, and the checkpoint formats that store them."""
