"""From the bytes of a file to UTF-8 text with Unix line ends."""

from __future__ import annotations

import codecs
import gzip
import re
import zlib

from ._notices import notify, option

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"BZh91AY": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b'{"': "JSON",
    b"[{": "JSON",
}


def decompressed(data: bytes, source: str) -> bytes:
    """`data`, unpacked if it is gzip, whatever the file is called."""
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{source}: the gzip data is damaged or cut short ({error})") from None


def line_at(text: bytes, position: int) -> int:
    """The number, from 1, of the line that holds byte `position`."""
    return text.count(b"\n", 0, position) + 1


def as_utf8(data: bytes, source: str, encoding: str | None) -> bytes:
    """`data` as valid UTF-8, with no byte-order mark and every line ending in a line feed."""
    for magic, kind in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise ValueError(f"{source} is {kind}; unpack it, or save it as CSV or Parquet")
    encoding = encoding or _detected_encoding(data, source)
    if encoding != "utf-8" or not data.isascii():
        try:
            data = data.decode(encoding).removeprefix("\ufeff").encode()
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}") from None
        except UnicodeDecodeError as error:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise ValueError(
                f"{source}, line {line}: not valid {encoding}; mend the line or give {option('encoding')}"
            ) from None
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (position := data.find(b"\0")) >= 0:
        raise ValueError(f"{source}, line {line_at(data, position)}: a NUL byte, so this is not a text file")
    return data if data.endswith(b"\n") else data + b"\n"


def _detected_encoding(data: bytes, source: str) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[:1000:2].count(0), data[1:1000:2].count(0)
    if max(even, odd) > len(data[:1000]) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    if data.isascii():
        return "utf-8"
    # Latin-1 text is rarely valid UTF-8 by chance, so valid sequences beside bad bytes mean damaged UTF-8.
    decoded = data.decode(errors="replace")
    bad = decoded.count("\ufffd")
    if len(decoded) - len(decoded.encode("ascii", "ignore")) - bad >= bad or b"\xef\xbf\xbd" in data:
        return "utf-8"
    encoding = "latin-1" if re.search(rb"[\x81\x8d\x8f\x90\x9d]", data) else "windows-1252"
    notify(f"{source} is not UTF-8 and was read as {encoding}; if that is wrong, give {option('encoding')}")
    return encoding
