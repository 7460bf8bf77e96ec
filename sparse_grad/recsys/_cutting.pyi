import numpy as np

def cut_lines(
    data: bytes, separator: int, width: int, n_lines: int
) -> list[tuple[np.ndarray, np.ndarray]] | None: ...
