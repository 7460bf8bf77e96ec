"""Sparse gradients for models written in NumPy."""

__all__: list[str] = []
