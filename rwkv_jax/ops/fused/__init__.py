"""Kernels for NVIDIA GPUs that do a block's work in few passes over memory. They have no gradients."""
