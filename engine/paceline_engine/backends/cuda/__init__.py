"""NVIDIA GPUs from sm_80 on: Triton kernels, replayed as CUDA graphs. Only this package imports Triton."""
