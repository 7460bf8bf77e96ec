"""The content of a gzip stream, to the last byte that it holds.

The fast readers that xopen offers drop what they have unpacked when they find that a file is cut short.
"""

from __future__ import annotations

import io

try:
    from isal.isal_zlib import decompressobj  # comes with xopen on the usual processors
except ImportError:
    from zlib import decompressobj  # type: ignore[assignment]

MAGIC = b"\x1f\x8b"
_WITH_HEADER, _STEP = 31, 1 << 17


class Gunzipped(io.BufferedIOBase):
    """Members may follow one another, with zeros between them."""

    def __init__(self, packed: io.BufferedIOBase) -> None:
        self._packed, self._member, self._input = packed, decompressobj(_WITH_HEADER), b""

    def read1(self, size: int = _STEP, /) -> bytes:
        """Up to `size` bytes, and none only at the end."""
        while True:
            if self._member.eof:
                data = self._member.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self._packed.read1(_STEP)):
                        return b""
                self._member, self._input = decompressobj(_WITH_HEADER), data
            content = self._member.decompress(self._input, size)
            self._input = self._member.unconsumed_tail
            if content:
                return content
            if not self._member.eof:
                if not (more := self._packed.read1(_STEP)):
                    raise EOFError("the file ends before its end-of-stream marker")
                self._input += more
