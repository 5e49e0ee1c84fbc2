"""Graphs to Triton kernels, for NVIDIA GPUs. Triton itself is imported only when a kernel is first needed."""
