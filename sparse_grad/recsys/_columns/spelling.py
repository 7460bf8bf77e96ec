"""What ids and categories are compared by: 12, 12.0 and "12" are one, and so are both forms of an accent."""

from __future__ import annotations

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SCIENTIFIC = r"^\d(\.\d+)?[eE]\+(0?\d|10)$"  # as np.savetxt writes
_THREE_ZEROS = r"\d[.,]000$"


def groups_thousands(text: pa.Array) -> bool:
    """Whether "3,000" is three thousand, rather than 3 in a column that is written with three decimals."""
    if not _may_spell_numbers(*characters_of(text)):
        return False
    has_zeros = pc.match_substring_regex(text, _THREE_ZEROS)
    return bool(pc.any(has_zeros).as_py() and not pc.all(has_zeros).as_py())


def comparable(text: pa.Array, has_thousands: bool) -> pa.Array:
    """`text` with one spelling for each id. `has_thousands` is what `groups_thousands` said."""
    characters, offsets = characters_of(text)
    if _may_spell_numbers(characters, offsets):
        scientific = pc.match_substring_regex(text, _SCIENTIFIC)
        if pc.any(scientific).as_py():
            plain = [_without_exponent(number) for number in text.filter(scientific).to_pylist()]
            text = pc.replace_with_mask(text, scientific, pa.array(plain, text.type))
        text = pc.replace_substring_regex(text, _whole_number(has_thousands), r"\1")
    if characters.isascii():
        return text
    return pa.array([unicodedata.normalize("NFC", key) for key in text.to_pylist()], pa.large_string())


def comparable_cell(cell: str) -> str | None:
    """As `comparable` for one string, or None if its meaning depends on the rest of its column."""
    if not cell.isascii():
        return unicodedata.normalize("NFC", cell)
    if cell.isalnum() or not cell[-1:].isdigit():
        return cell
    if re.search(_THREE_ZEROS, cell):
        return None
    return re.sub(
        _whole_number(False), r"\1", _without_exponent(cell) if re.match(_SCIENTIFIC, cell) else cell
    )


def characters_of(text: pa.Array) -> tuple[bytes, np.ndarray]:
    """The bytes of all the strings, and where each starts and the last one ends."""
    if not len(text):
        return b"", np.zeros(1, np.int64)
    _, starts, data = text.buffers()
    width = np.int64 if text.type == pa.large_string() else np.int32
    offsets = np.frombuffer(starts, width, text.offset + len(text) + 1)[text.offset :]
    first, last = int(offsets[0]), int(offsets[-1])
    return data[first:last].to_pybytes() if last > first else b"", offsets - first


def _may_spell_numbers(characters: bytes, offsets: np.ndarray) -> bool:
    """A quick test that spares most columns the regular expressions."""
    if b"." not in characters and b"," not in characters and b"+" not in characters:
        return False
    return bool((np.frombuffer(characters, np.uint8)[offsets[1:] - 1] - np.uint8(ord("0")) < 10).any())


def _whole_number(has_thousands: bool) -> str:
    return rf"^(-?\d+)[.,]({'00?|0{4,}' if has_thousands else '0+'})$"


def _without_exponent(number: str) -> str:
    return f"{float(number):.15g}"
