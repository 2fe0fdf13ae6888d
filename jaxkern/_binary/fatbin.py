"""Takes the cubins and the PTX out of a fatbin."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from jaxkern._errors import CompileError, ToolchainError

MAGIC = struct.pack("<I", 0xBA55ED50)

_PTX, _CUBIN = 1, 2
_LZ4, _ZSTD = 0x2000, 0x8000
_LARGEST = 2**31 - 1
_CONTAINER = struct.Struct("<4s2xHQ")
_MEMBER = struct.Struct("<H2xIQII16xQ8xQ")
# Of the options stored with PTX, those that shape the machine code.
_OPTION = r"-O\d|--?(?:maxrregcount|fmad|opt-level|dlcm|dscm|Ofast-compile|Ofc)[= ]\w+"


class Member(NamedTuple):
    data: bytes
    ptxas_options: tuple[str, ...] = ()


def members(data: bytes, label: str) -> list[Member]:
    """Those of every container in `data`. Other members, such as LTO IR, are left out."""
    try:
        return [member for body in _containers(data) for member in _members(body)]
    except (struct.error, ValueError) as error:
        raise CompileError(
            f"{label} is a truncated or damaged fatbin of {len(data)} bytes ({error}).\n"
            "  Build or copy it again, and read it in binary mode."
        ) from None


def _containers(data: bytes) -> Iterator[bytes]:
    while data := data.lstrip(b"\0"):
        magic, header, size = _CONTAINER.unpack_from(data)
        if magic != MAGIC or header < _CONTAINER.size:
            raise ValueError("a header is not a fatbin's")
        yield _part(data, header, size)
        data = data[header + size :]


def _members(body: bytes) -> Iterator[Member]:
    offset = 0
    while offset < len(body):
        kind, header, size, packed, options, flags, unpacked = _MEMBER.unpack_from(body, offset)
        if header < _MEMBER.size:
            raise ValueError("a member has no header")
        head, data = _part(body, offset, header), _part(body, offset + header, size)
        offset += header + size
        if kind not in (_PTX, _CUBIN):
            continue
        if flags & (_LZ4 | _ZSTD):
            data = _decompressed(_part(data, 0, packed), unpacked, bool(flags & _ZSTD))
        yield Member(data, _options(head, options) if kind == _PTX and options else ())


def _part(data: bytes, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise ValueError(f"{start + size - len(data)} bytes are missing")
    return data[start : start + size]


def _options(header: bytes, place: int) -> tuple[str, ...]:
    text = _part(header, *struct.unpack_from("<II", header, place)).decode(errors="replace")
    return tuple(option.replace(" ", "=") for option in re.findall(_OPTION, text))


def _decompressed(data: bytes, size: int, is_zstd: bool) -> bytes:
    if size > _LARGEST:
        raise ValueError(f"a member claims {size} bytes")
    buffer = ctypes.create_string_buffer(size)
    if is_zstd:
        function = _library("zstd").ZSTD_decompress
        function.restype = ctypes.c_size_t
        written = function(buffer, ctypes.c_size_t(size), data, ctypes.c_size_t(len(data)))
    else:
        written = _library("lz4").LZ4_decompress_safe(data, buffer, len(data), size)
    if written != size:
        raise ValueError("a member does not decompress")
    return buffer.raw


def _library(name: str) -> ctypes.CDLL:
    """The system's, which its package manager needs too."""
    try:
        return ctypes.CDLL(f"lib{name}.so.1")
    except OSError as error:
        raise ToolchainError(
            f"This fatbin is compressed with {name}: {error}.\n"
            f"  Install the system's lib{name}, or build with nvcc --compress-mode=none."
        ) from None
