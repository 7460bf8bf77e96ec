"""The traffic of three ways to sum a sparse gradient over ranks, and the choice between them."""

from collections.abc import Sequence

ALGORITHMS = ("allgather", "owner", "dense")

INDEX_BYTES = 8
SAMPLES_PER_RANK = 32

_ROUNDS = {"allgather": 1, "owner": 5, "dense": 2}
# The price of one message, and of merging or copying a byte in memory, both in bytes received.
_MESSAGE_PRICE = 4096
_MEMORY_PRICE = 0.25


def received_bytes(
    algorithm: str, ranks: int, listed: float, union: float, rows: int, row_bytes: int
) -> float:
    """Return the mean bytes that a rank receives, apart from the opening notes of every collective.

    A rank lists `listed` of the table's `rows` on average, and all together list `union`.
    """
    others = ranks - 1
    if algorithm == "allgather":
        return others * listed * (row_bytes + INDEX_BYTES)
    if algorithm == "owner":
        bookkeeping = others * (SAMPLES_PER_RANK + 2) * INDEX_BYTES
        return others / ranks * (listed + union) * (row_bytes + INDEX_BYTES) + bookkeeping
    return 2 * others / ranks * rows * (row_bytes + 1 / 8)


def choose(counts: Sequence[int], rows: int, row_bytes: int, among: Sequence[str] = ALGORITHMS) -> str:
    """Return the cheapest algorithm, given how many rows each rank lists.

    The arithmetic is plain Python, whose result can't depend on a rank's instruction set.
    """
    ranks, listed = len(counts), sum(counts) / len(counts)
    # The union as if ranks drew rows independently and uniformly. Skewed ids overlap more.
    union = 0.0
    for count in counts:
        union += count * (1 - union / max(rows, 1))
    rows_handled = {"allgather": ranks * listed, "owner": listed, "dense": listed + rows + union}

    def price(algorithm: str) -> float:
        return (
            received_bytes(algorithm, ranks, listed, union, rows, row_bytes)
            + _MEMORY_PRICE * rows_handled[algorithm] * row_bytes
            + _MESSAGE_PRICE * _ROUNDS[algorithm] * (ranks - 1)
        )

    return min(among, key=price)
