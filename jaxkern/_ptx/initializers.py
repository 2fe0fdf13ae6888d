"""The bytes that a module's variable starts with, and its name as the user wrote it."""

from __future__ import annotations

import re
import struct

from jaxkern._ptx import ir

_FLOATS = {"f32": "<f", "f64": "<d", "f16": "<e"}


def initial_bytes(
    variable: ir.Variable,
) -> tuple[bytes, list[tuple[int, int, ir.Reference]]]:
    """The bytes, and the offset and size of each address that belongs in them."""
    size = ir.TYPE_SIZES[variable.type]
    data = bytearray()
    references = []
    for value in variable.initializer[: variable.size // size]:
        if isinstance(value, ir.Reference):
            references.append((len(data), min(size, 8) if value.byte is None else 1, value))
            value = 0
        data += _scalar(value, variable.type, size)
    return bytes(data), references


def _scalar(value: int | ir.Float, kind: str, size: int) -> bytes:
    if isinstance(value, ir.Float):
        bits = value.bits.to_bytes(value.width // 8, "little")
        if kind not in _FLOATS or len(bits) == size:
            return bits[:size].ljust(size, b"\0")
        (number,) = struct.unpack("<f" if value.width == 32 else "<d", bits)
        try:
            return struct.pack(_FLOATS[kind], number)
        except OverflowError:
            return struct.pack(_FLOATS[kind], number * float("inf"))
    return (value % 256**size).to_bytes(size, "little")


def readable_name(symbol: str, *, first: bool = False) -> str:
    """The last identifier of a mangled name; with `first`, the last before its parameters."""
    if not symbol.startswith("_Z"):
        return symbol
    if first:
        name, rest = symbol, symbol[2:].lstrip("NL")
        while length := re.match(r"\d{1,4}", rest):
            end = length.end() + int(length[0])
            name, rest = rest[length.end() : end], rest[end:] if "N" in symbol[2:3] else ""
        return name
    for match in re.finditer(r"(?=(\d{1,4})([A-Za-z_]))", symbol):
        end = match.start(2) + int(match[1])
        if end <= len(symbol) and re.fullmatch(r"E?(_\d|__\d+_)?(\$\d+)?", symbol[end:]):
            return symbol[match.start(2) : end]
    return symbol
