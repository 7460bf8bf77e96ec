"""Whole computations on the kernels' threads: fused arithmetic, dense layers and least squares."""
