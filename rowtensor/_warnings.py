"""The warning that the NumPy tape and the PyTorch drop-ins share."""


class DensifyWarning(UserWarning):
    """A sparse gradient of 64 MiB or more was made dense. Filter it as an error for a strict mode."""
