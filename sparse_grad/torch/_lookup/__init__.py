"""A lookup's way from PyTorch's arguments to a back end, and its gradient's way back."""

from . import calls  # noqa: F401 (it tells the guard which calls are lookups)
