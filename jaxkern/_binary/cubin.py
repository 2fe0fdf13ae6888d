"""Reads a cubin: its architecture, its variables, and what each of its kernels needs."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxkern._arch import HOPPER, capability_of
from jaxkern._errors import CompileError, ToolchainError
from jaxkern._ptx.analysis import Bounds, Extent

MAGIC = b"\x7fELF"

# The records of the .nv.info sections, which cuobjdump calls EIATTR_*.
_MAX_THREADS, _REQNTID, _KPARAM_INFO, _REGCOUNT = 0x05, 0x10, 0x17, 0x2F
_CTA_PER_CLUSTER, _KPARAM_INFO_V2, _LANGUAGE = 0x3D, 0x45, 0x66
_CRS_STACK_SIZE = 0x1E
_TILE_IR = 7
_ACCELERATOR_TARGET = 0x09  # in .nv.compat
_IS_ENTRY = 0x10  # in a symbol's st_other
_RESERVED_SHARED = 1024  # From sm_90 on, a kernel's shared section starts with the system's part.


class CubinKernel(NamedTuple):
    """A kernel's machine code."""

    parameter_sizes: tuple[int, ...]
    bounds: Bounds
    registers: int
    tile: bool
    has_unbounded_stack: bool


class Cubin(NamedTuple):
    """`virtual` is the capability of the PTX that it was made from. Variables have their sizes."""

    data: bytes
    arch: str
    virtual: int
    kernels: dict[str, CubinKernel]
    variables: dict[str, int]
    host_machine: str | None  # of the host code that the driver runs for some Tile kernels


def read(data: bytes, label: str) -> Cubin:
    """Any bytes give a whole cubin or a `CompileError`, whose subject is `label`."""
    try:
        from elftools.elf.elffile import ELFFile
    except ImportError as error:
        raise ToolchainError(f"Cannot read a cubin: {error}. Run: pip install pyelftools") from None
    try:
        elf = ELFFile(io.BytesIO(data))
        _check_kind(elf, label)
        in_order = _whole_sections(elf, len(data))
        sections = {section.name: section for section in in_order}
        arch, virtual = _architectures(elf, sections)
        host = sections.get(".nv.host")
        machine = None if host is None else ELFFile(io.BytesIO(host.data())).get_machine_arch()
        return Cubin(data, arch, virtual, *_contents(data, arch, in_order), machine)
    except CompileError:
        raise
    except Exception as error:  # pyelftools raises many kinds for a damaged file.
        raise CompileError(
            f"{label} is a truncated or damaged cubin of {len(data)} bytes ({error!s:.200}).\n"
            "  Build or copy it again, and read it in binary mode."
        ) from None


def _check_kind(elf: Any, label: str) -> None:
    if elf["e_machine"] != "EM_CUDA" or elf.elfclass != 64 or not elf.little_endian:
        raise CompileError(
            f"{label} is an ELF file for {elf.get_machine_arch()}, not a 64-bit cubin.\n"
            "  Build the kernels with nvcc -cubin, -fatbin or -ptx, or extract them from a "
            "program or library with cuobjdump -xelf all."
        )
    if elf["e_type"] != "ET_EXEC":
        raise CompileError(
            f"{label} is relocatable device code, which cannot be launched.\n"
            "  Build it without -rdc=true, or link it with nvcc -dlink -cubin."
        )


def _whole_sections(elf: Any, size: int) -> list[Any]:
    """The sections, once all is seen to lie in the file: the driver is not told its size."""
    tables = (("e_shoff", "e_shnum", "e_shentsize"), ("e_phoff", "e_phnum", "e_phentsize"))
    if (end := max(elf[start] + elf[count] * elf[each] for start, count, each in tables)) > size:
        raise ValueError(f"its headers end at byte {end}")
    if elf["e_shentsize"] != 64 or (elf["e_phnum"] and elf["e_phentsize"] != 56):
        raise ValueError("its headers have the wrong size")
    sections = list(elf.iter_sections())
    names_size = sections[elf.get_shstrndx()]["sh_size"]
    for section in sections:
        # Shared memory is stored nowhere, also where its section has a type of NVIDIA's own.
        is_stored = section["sh_type"] != "SHT_NOBITS" and ".nv.shared" not in section.name
        if (
            section["sh_offset"] + section["sh_size"] * is_stored > size
            or section["sh_link"] >= len(sections)
            or section["sh_name"] >= names_size
        ):
            raise ValueError(f"its section {section.name} lies outside it")
    if any(part["p_offset"] + part["p_filesz"] > size for part in elf.iter_segments()):
        raise ValueError("a segment lies outside it")
    return sections


def _architectures(elf: Any, sections: dict[str, Any]) -> tuple[str, int]:
    flags = elf["e_flags"]
    if elf["e_ident"]["EI_ABIVERSION"] < 8:
        return f"sm_{flags & 0xFF}{'a' * bool(flags & 0x800)}", flags >> 16 & 0xFF
    compatibility = dict(_records(sections.get(".nv.compat")))
    is_specific = flags & 0x8 or any(compatibility.get(_ACCELERATOR_TARGET, b""))
    note = sections.get(".note.nv.cuinfo") or sections.get(".note.nv.cuver")
    virtual = 0 if note is None else struct.unpack_from("<H", note.data(), 26)[0]
    return f"sm_{flags >> 8 & 0xFF}{'a' * bool(is_specific)}", virtual


def _records(section: Any) -> Iterator[tuple[int, bytes]]:
    """Each has a format, a kind, and two bytes that are its value or the length of its value."""
    data, offset = b"" if section is None else section.data(), 0
    while offset < len(data):
        form, kind, length = struct.unpack_from("<BBH", data, offset)
        start, length = (offset + 4, length) if form == 4 else (offset + 2, 2)
        yield kind, struct.unpack_from(f"{length}s", data, start)[0]
        offset = start + length


def _contents(
    data: bytes, arch: str, in_order: list[Any]
) -> tuple[dict[str, CubinKernel], dict[str, int]]:
    names = [section.name for section in in_order]
    sections = dict(zip(names, in_order, strict=True))
    table = sections[".symtab"]
    records = _records(sections.get(".nv.info"))
    registers = dict(struct.unpack("<II", value) for kind, value in records if kind == _REGCOUNT)
    reserved = _RESERVED_SHARED if capability_of(arch) >= HOPPER else 0
    kernels, variables = {}, {}
    for index, symbol in enumerate(table.iter_symbols()):
        kind, place = symbol["st_info"]["type"], symbol["st_shndx"]
        if not isinstance(place, int):
            continue
        other = data[table["sh_offset"] + index * table["sh_entsize"] + 5]  # pyelftools drops bits
        if kind == "STT_FUNC" and other & _IS_ENTRY:
            section = sections.get(f".nv.shared.{symbol.name}")
            shared = 0 if section is None else max(section["sh_size"] - reserved, 0)
            info = list(_records(sections[f".nv.info.{symbol.name}"]))
            kernels[symbol.name] = _entry(info, shared, registers[index])
        elif kind == "STT_OBJECT" and names[place].startswith((".nv.global", ".nv.constant3")):
            variables[symbol.name] = symbol["st_size"]
    return kernels, variables


def _entry(records: list[tuple[int, bytes]], shared: int, registers: int) -> CubinKernel:
    sizes, values = {}, dict(records)
    for kind, value in records:
        if kind in (_KPARAM_INFO, _KPARAM_INFO_V2):
            position, packed = struct.unpack("<4xH2xI", value)
            sizes[position] = packed >> 18 if kind == _KPARAM_INFO else packed & 0xFFFF

    def extent(kind: int) -> Extent | None:
        return struct.unpack("<III", values[kind]) if kind in values else None

    most = extent(_MAX_THREADS)
    threads = math.prod(most) if most else None
    bounds = Bounds(threads, extent(_REQNTID), extent(_CTA_PER_CLUSTER), shared, False)
    in_order = tuple(sizes[position] for position in range(len(sizes)))
    languages = struct.iter_unpack("<I", values.get(_LANGUAGE, b""))  # Inline PTX adds one.
    is_unbounded = values.get(_CRS_STACK_SIZE) == b"\xff" * 4
    return CubinKernel(in_order, bounds, registers, (_TILE_IR,) in languages, is_unbounded)
