"""Writes the records that csrc/reader.h reads."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator


def record(*fields: object) -> bytes:
    """A CRC-32 and then the fields: ints, strings, bytes, lists (counted) and tuples (not)."""
    body = b"".join(_encode(fields))
    return struct.pack("<q", zlib.crc32(body)) + body


def _encode(value: object) -> Iterator[bytes]:
    if isinstance(value, int):
        yield struct.pack("<q", value)
    elif isinstance(value, str):
        yield from _encode(value.encode())
    elif isinstance(value, bytes):
        yield struct.pack("<q", len(value)) + value
    elif isinstance(value, list | tuple):
        if isinstance(value, list):
            yield struct.pack("<q", len(value))
        for item in value:
            yield from _encode(item)
    else:
        raise TypeError(f"a record cannot hold {value!r}")
