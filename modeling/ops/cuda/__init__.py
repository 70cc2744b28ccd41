"""The ops as Triton kernels for NVIDIA GPUs."""
