"""Take the bytes of a checkpoint apart, and put them together again."""

import json


def split(data):
    """The parsed header, and the bytes of the arrays."""
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def joined(header, arrays):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + arrays


def without_checksums(data):
    header, arrays = split(data)
    del header["__metadata__"]["checksums"], header["__metadata__"]["header_checksum"]
    return joined(header, arrays)


def with_a_flipped_bit(data, name, position=-1):
    """Damage the byte at `position` of the tensor `name`."""
    header, arrays = split(data)
    damaged = bytearray(data)
    damaged[len(data) - len(arrays) + range(*header[name]["data_offsets"])[position]] ^= 1
    return bytes(damaged)
