"""An open checkpoint file, and the ways to read an array's bytes from it."""

import math
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import numpy as np

from rowtensor import get_num_threads

from ._format import (
    BLOCK_BYTES,
    PIECE_BYTES,
    CheckpointError,
    Header,
    Tensor,
    blocks,
    name_of,
    new_checksum,
    parse_header,
    read_header_text,
)

_VERIFY_BYTES = 512 << 10  # small enough to be hashed while it is still in the processor's cache
_MOST_THREADS = 4

T = TypeVar("T")


class CheckpointFile:
    """Keeps to the file that `path` names now, even after a save has put another in its place.

    `load` takes it as a path, so that a load in several stages reads one file:

        with CheckpointFile(path) as file:
            load(file, settings=settings)
            load(file, model=build(settings))
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        self._file = open(self._path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK))  # noqa: SIM115
        self._helpers = ThreadPoolExecutor(_MOST_THREADS - 1)  # starts no thread until one is needed

    def __fspath__(self) -> str:
        return self._path

    def __enter__(self) -> "CheckpointFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._helpers.shutdown()
        self._file.close()

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(f"can't load {self._path}: {error}") from error.__cause__

    def was_replaced(self) -> bool:
        """Whether the path now leads to another file, or to none."""
        try:
            return not os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path))
        except OSError:
            return True

    def header(self) -> Header:
        """Parse the header anew, so that the caller may change its values."""
        return parse_header(self._header_text(), os.fstat(self._file.fileno()).st_size)

    def fingerprint(self) -> str:
        """Differs between files whose headers do, and so between any two that have checksums."""
        with self.named_in_errors():
            return new_checksum(self._header_text()).hexdigest()

    def verify(self, tensors: Mapping[str, Tensor], rows: Mapping[str, np.ndarray]) -> None:
        """Raise unless each piece matches its checksum, if it has one. Of some tensors only `rows` matter."""
        pieces = [(saved, n) for name, saved in tensors.items() for n in _pieces_of(saved, rows.get(name))]
        self._share(self._verify_pieces, pieces, sum(saved.nbytes >= PIECE_BYTES for saved, _ in pieces))

    def read(self, saved: Tensor, array: np.ndarray, first_row: int = 0) -> None:
        """Fill `array`, of any layout, with consecutive rows."""
        start, placed = saved.start + first_row * math.prod(saved.shape[1:]) * saved.dtype.itemsize, []
        for block in blocks(array):
            placed.append((block, start))
            start += block.size * saved.dtype.itemsize
        # In another layout, each thread would need a buffer.
        self._share(partial(self._read_blocks, saved.dtype), placed, len(placed) * array.flags.c_contiguous)

    def read_fields(self, saved: Tensor, array: np.ndarray, runs: list[tuple[int, int]]) -> None:
        """Fill the start of each field of a grown table, given the saved and the present rows of each."""
        first_saved = first = 0
        for saved_rows, rows in runs:
            self.read(saved, array[first : first + saved_rows], first_saved)
            first_saved, first = first_saved + saved_rows, first + rows

    def read_rows(self, saved: Tensor, array: np.ndarray, ids: np.ndarray) -> None:
        """Fill `array` with the rows `ids`, which ascend. Those past the saved ones stay as they are."""
        ids = ids[: np.searchsorted(ids, saved.shape[0])]
        span = max(1, BLOCK_BYTES * saved.shape[0] // max(1, saved.nbytes))
        start = 0
        while start < len(ids):
            first = int(ids[start])
            stop = int(np.searchsorted(ids, first + span))
            block = np.empty((ids[stop - 1] - first + 1, *saved.shape[1:]), saved.dtype)
            self.read(saved, block, first)
            array[start:stop] = block[ids[start:stop] - first]
            start = stop

    def equals(self, saved: Tensor, array: np.ndarray) -> bool:
        self._file.seek(saved.start)
        pieces = (block.astype(saved.dtype, copy=False).tobytes() for block in blocks(array))
        return saved.shape == array.shape and all(self._file.read(len(piece)) == piece for piece in pieces)

    def _share(self, work: Callable[[Iterator[T]], None], items: list[T], large: int) -> None:
        """Have a few threads take `items` from one queue, but no more than there are `large` ones."""
        queue = iter(items)

        def work_off() -> None:
            try:
                work(queue)
            finally:  # after an error or an interrupt, leave nothing for the other threads
                for _ in queue:
                    pass

        others = []
        with suppress(RuntimeError):  # once the main thread has ended, Python gives no helpers
            for _ in range(min(get_num_threads(), _MOST_THREADS, large) - 1):
                others.append(self._helpers.submit(work_off))
        try:
            work_off()
        finally:
            for other in others:
                other.result()

    def _read_blocks(self, dtype: np.dtype, queue: Iterator[tuple[np.ndarray, int]]) -> None:
        for block, start in queue:
            direct = block.flags.c_contiguous and block.dtype == dtype
            buffer = block if direct else np.empty(block.shape, dtype)
            self._fill(buffer.reshape(-1).view(np.uint8).data, start)
            if not direct:
                block[...] = buffer

    def _verify_pieces(self, queue: Iterator[tuple[Tensor, int]]) -> None:
        buffer = memoryview(bytearray(_VERIFY_BYTES))
        for saved, number in queue:
            checksum, first = new_checksum(), saved.start + number * PIECE_BYTES
            stop = min(first + PIECE_BYTES, saved.start + saved.nbytes)
            for start in range(first, stop, _VERIFY_BYTES):
                self._fill(part := buffer[: stop - start], start)
                checksum.update(part)
            if checksum.hexdigest() != saved.checksums[number]:
                raise CheckpointError(f"its array {name_of(saved.path)!r} is damaged: the checksum differs")

    def _fill(self, buffer: memoryview, start: int) -> None:
        while buffer:
            if not (count := os.preadv(self._file.fileno(), [buffer], start)):
                raise CheckpointError("it was truncated while it was being read")
            buffer, start = buffer[count:], start + count

    def _header_text(self) -> bytes:
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            raise CheckpointError("it is not a regular file")
        self._file.seek(0)
        return read_header_text(self._file)


def _pieces_of(saved: Tensor, ids: np.ndarray | None) -> range:
    """The pieces with checksums from the first to the last of the rows `ids`, which ascend."""
    if ids is None:
        return range(len(saved.checksums))
    if not len(ids):
        return range(0)
    row_bytes = math.prod(saved.shape[1:]) * saved.dtype.itemsize
    start, stop = int(ids[0]) * row_bytes, (int(ids[-1]) + 1) * row_bytes
    return range(start // PIECE_BYTES, min(-(-stop // PIECE_BYTES), len(saved.checksums)))
