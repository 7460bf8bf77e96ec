"""What the columns of a table mean, and their cells as ids, numbers and labels."""

__all__: list[str] = []
